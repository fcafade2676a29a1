"""These functions load and store vectors in kernels, unchecked. `memory` is a flat array or a scratch area."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nvs.kernels.cpu.runtime.jit import inline
from nvs.kernels.cpu.runtime.simd import (
    BUTTERFLY,
    CPU_FEATURES,
    FLOATS,
    INT,
    INTS,
    LANES,
    Vec,
    as_vector,
    call_llvm,
    integers,
    mask,
    shuffle,
    vector,
)

Memory = Any

_HALF = LANES // 2
# For each value of eight flags, this lists the lanes that are set, and then the others.
_SET_LANES = np.argsort(~np.arange(1 << _HALF)[:, None] >> np.arange(_HALF) & 1, kind="stable").astype(np.int32).ravel()


def address(context: Any, builder: Any, kind: Any, memory: Any, at: Any, lanes: int) -> tuple[Any, Any]:
    """Return a pointer to `lanes` elements, and their type."""
    start = memory if isinstance(kind, types.CPointer) else context.make_array(kind)(context, builder, memory).data
    elements = ir.VectorType(context.get_data_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(start, [at]), elements.as_pointer()), elements


def _load(context: Any, builder: Any, kind: Any, memory: Any, at: Any, lanes: int = LANES) -> Any:
    pointer, elements = address(context, builder, kind, memory, at, lanes)
    return builder.load(pointer, align=1, typ=elements)


def _store(context: Any, builder: Any, kind: Any, memory: Any, at: Any, value: Any) -> None:
    builder.store(value, address(context, builder, kind, memory, at, value.type.count)[0], align=1)


@intrinsic
def load(typing: Any, memory: Any, at: Any) -> Any:
    """Load 16 neighbouring values of float32, int32 or uint8, as floats."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _load(context, builder, memory, *arguments)
        if memory.dtype == types.float32:
            return values
        return builder.sitofp(values, FLOATS) if memory.dtype.signed else builder.uitofp(values, FLOATS)

    return vector(memory, types.intp), lower


@intrinsic
def load_ints(typing: Any, memory: Any, at: Any) -> Any:
    """Load 16 neighbouring values of int32, as integers."""
    return integers(memory, types.intp), lambda context, builder, _, given: _load(context, builder, memory, *given)


@intrinsic
def store(typing: Any, memory: Any, at: Any, value: Any) -> Any:
    """Store floats as float32, or as int32 by truncation, and integers as int32."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values = arguments[2] if value == integers else as_vector(context, builder, arguments[2], value)
        if memory.dtype == types.int32 and value != integers:
            values = builder.fptosi(values, INTS)
        _store(context, builder, memory, arguments[0], arguments[1], values)

    return types.void(memory, types.intp, value), lower


def _permute(builder: Any, values: Any, picks: Any) -> Any:
    if "+avx2" in CPU_FEATURES:
        return call_llvm(builder, "llvm.x86.avx2.permd", values.type, values, picks)
    result = values
    for lane in range(values.type.count):
        value = builder.extract_element(values, builder.extract_element(picks, INT(lane)))
        result = builder.insert_element(result, value, INT(lane))
    return result


@intrinsic
def _compress(typing: Any, memory: Any, at: Any, values: Any, flags: Any, table: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, place, whole, chosen, set_lanes = arguments
        if "+avx512f" in CPU_FEATURES:
            packed = call_llvm(builder, "llvm.x86.avx512.mask.compress.v16i32", INTS, whole, whole, chosen)
            _store(context, builder, memory, start, place, packed)
            return builder.ctpop(builder.zext(builder.bitcast(chosen, ir.IntType(LANES)), place.type))
        for lanes in (list(range(_HALF)), list(range(_HALF, LANES))):
            half = shuffle(builder, whole, whole, lanes)
            bits = builder.zext(builder.bitcast(shuffle(builder, chosen, chosen, lanes), ir.IntType(_HALF)), place.type)
            picks = _load(context, builder, table, set_lanes, builder.mul(bits, bits.type(_HALF)), _HALF)
            _store(context, builder, memory, start, place, _permute(builder, half, picks))
            place = builder.add(place, builder.ctpop(bits))
        return builder.sub(place, arguments[1])

    return types.intp(memory, types.intp, integers, mask, table), lower


@inline
def compress(memory: Memory, at: int, values: Vec, flags: Vec) -> int:
    """Store the integers whose flags are set side by side, and count them. Up to 16 places are overwritten."""
    return _compress(memory, at, values, flags, _SET_LANES)


@intrinsic
def broadcast(typing: Any, memory: Any, at: Any) -> Any:
    """Load one float32 into every lane."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        single = _load(context, builder, memory, arguments[0], arguments[1], 1)
        return shuffle(builder, single, single, [0] * LANES)

    return vector(memory, types.intp), lower


def _gather(context: Any, builder: Any, kind: Any, memory: Any, places: Any) -> Any:
    values = ir.Constant(ir.VectorType(context.get_data_type(kind.dtype), LANES), None)
    for lane in range(LANES):
        single = _load(context, builder, kind, memory, builder.extract_element(places, INT(lane)), 1)
        values = builder.insert_element(values, builder.extract_element(single, INT(0)), INT(lane))
    return values


@intrinsic
def gather(typing: Any, memory: Any, places: Any) -> Any:
    """Load a float32 or uint8 for each lane, from its own place."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = _gather(context, builder, memory, *arguments)
        return values if memory.dtype == types.float32 else builder.uitofp(values, FLOATS)

    return vector(memory, integers), lower


def _bytes_by(fetch: Any, place_type: Any) -> Any:
    result = types.UniTuple(vector, 4)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words, low_byte = fetch(context, builder, signature.args[0], *arguments), ir.Constant(INTS, [255] * LANES)
        shifted = (builder.lshr(words, ir.Constant(INTS, [bits] * LANES)) for bits in (0, 8, 16, 24))
        floats = [builder.sitofp(builder.and_(each, low_byte), FLOATS) for each in shifted]
        return context.make_tuple(builder, result, floats)

    return intrinsic(lambda typing, memory, place: (result(memory, place_type), lower))


# These fetch an int32 for each lane as `load` and `gather` do, and return its four bytes as floats, the lowest first.
load_bytes, gather_bytes = _bytes_by(_load, types.intp), _bytes_by(_gather, integers)


@intrinsic
def load_quads(typing: Any, memory: Any, at: Any, stride: Any) -> Any:
    """Load four runs of four float32, `stride` apart."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, first, step = arguments
        places = [builder.add(first, builder.mul(step, step.type(run))) for run in range(4)]
        quads = [_load(context, builder, memory, start, place, 4) for place in places]
        low, high = (shuffle(builder, quads[run], quads[run + 1], list(range(8))) for run in (0, 2))
        return shuffle(builder, low, high, list(range(LANES)))

    return vector(memory, types.intp, types.intp), lower


@intrinsic
def store_quads(typing: Any, memory: Any, at: Any, stride: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, first, step, values = arguments
        for run in range(4):
            quad = shuffle(builder, values, values, list(range(4 * run, 4 * run + 4)))
            _store(context, builder, memory, start, builder.add(first, builder.mul(step, step.type(run))), quad)

    return types.void(memory, types.intp, types.intp, vector), lower


@intrinsic
def load_halves(typing: Any, memory: Any, low_at: Any, high_at: Any) -> Any:
    """Load two runs of eight float32."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low, high = (_load(context, builder, memory, arguments[0], at, LANES // 2) for at in arguments[1:])
        return shuffle(builder, low, high, list(range(LANES)))

    return vector(memory, types.intp, types.intp), lower


@intrinsic
def accumulate_halves(typing: Any, memory: Any, low_at: Any, high_at: Any, value: Any) -> Any:
    """Add to two runs of eight float32, one after the other, so they may overlap."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start, *places, values = arguments
        for first, at in zip((0, LANES // 2), places, strict=True):
            half = shuffle(builder, values, values, list(range(first, first + LANES // 2)))
            total = builder.fadd(_load(context, builder, memory, start, at, LANES // 2), half)
            _store(context, builder, memory, start, at, total)

    return types.void(memory, types.intp, types.intp, vector), lower


@intrinsic
def transpose(typing: Any, source: Any, source_at: Any, target: Any, target_at: Any) -> Any:
    """Copy a 16 x 16 matrix of float32, transposed. The two may be the same."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def place(start: Any, row: int) -> Any:
            return builder.add(start, start.type(row * LANES))

        rows = [_load(context, builder, source, arguments[0], place(arguments[1], row)) for row in range(LANES)]
        for distance, picks in zip((1, 2, 4, 8), BUTTERFLY, strict=True):
            for row in (row for row in range(LANES) if not row & distance):
                rows[row], rows[row + distance] = [shuffle(builder, rows[row], rows[row + distance], p) for p in picks]
        rows = [rows[row // 4 * 4 + (0, 2, 1, 3)[row % 4]] for row in range(LANES)]
        for row, values in enumerate(rows):
            _store(context, builder, target, arguments[2], place(arguments[3], row), values)

    return types.void(source, types.intp, target, types.intp), lower


def _scratch_of(element: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def allocate(typing: Any, count: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            area = cgutils.alloca_once(builder, context.get_data_type(element), size=count.literal_value)
            area.align = 64
            return area

        return (types.CPointer(element)(count), lower) if isinstance(count, types.IntegerLiteral) else None

    return allocate


# These allocate uninitialised memory on the calling function's stack. The count must be a constant.
scratch = _scratch_of(types.float32)
scratch_ints = _scratch_of(types.int32)


@intrinsic
def prefetch(typing: Any, memory: Any, at: Any) -> Any:
    """Start fetching a cache line. Any address will do."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        element, _ = address(context, builder, memory, arguments[0], arguments[1], 1)
        line = builder.bitcast(element, cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT, INT, INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [line, INT(0), INT(3), INT(1)])  # to read, into every level, as data

    return types.void(memory, types.intp), lower


@inline
def load_row(memory: Memory, row: int, x: int, width: int) -> Vec:
    """Load 16 values from column `x` of the row that starts at `row`, with zeros outside its `width`."""
    if x >= 0 and x + LANES <= width:
        return load(memory, row + x)
    part = scratch(LANES)
    store(part, 0, 0.0)
    for lane in range(max(0, -x), min(LANES, width - x)):
        part[lane] = memory[row + x + lane]
    return load(part, 0)


@inline
def store_row(memory: Memory, row: int, x: int, width: int, value: Vec) -> None:
    """This is the reverse of `load_row`, for x >= 0."""
    if x + LANES <= width:
        store(memory, row + x, value)
    else:
        part = scratch(LANES)
        store(part, 0, value)
        for lane in range(width - x):
            memory[row + x + lane] = part[lane]


@inline
def accumulate(memory: Memory, at: int, value: Vec) -> None:
    store(memory, at, load(memory, at) + value)


@inline
def load3(memory: Memory, at: int) -> tuple[Vec, Vec, Vec]:
    return load(memory, at), load(memory, at + LANES), load(memory, at + 2 * LANES)


@inline
def store3(memory: Memory, at: int, values: tuple[Vec, Vec, Vec]) -> None:
    store(memory, at, values[0])
    store(memory, at + LANES, values[1])
    store(memory, at + 2 * LANES, values[2])


@inline
def broadcast3(memory: Memory, at: int) -> tuple[Vec, Vec, Vec]:
    return broadcast(memory, at), broadcast(memory, at + 1), broadcast(memory, at + 2)
