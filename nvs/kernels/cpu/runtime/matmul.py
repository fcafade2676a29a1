"""This module multiplies small matrices inside kernels, in float32 or in bfloat16 pairs.

A pair is two bfloat16 in the room of one float32: two neighbours along the axis that is summed over. One instruction
multiplies both and adds them in float32, so a paired product is an ordinary one of half the depth.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic

from nvs.kernels.cpu.runtime.jit import inline
from nvs.kernels.cpu.runtime.memory import Memory, address
from nvs.kernels.cpu.runtime.simd import CPU_FEATURES, FLOATS, INTS, LANES, call_llvm, shuffle, vector

_MANY_REGISTERS = "+avx512f" in CPU_FEATURES
# Intel's instruction is no faster than two in float32.
HAS_PAIRS = "+avx512bf16" in CPU_FEATURES and (config.CPU_NAME or binding.get_host_cpu_name()).startswith("znver")

_ROWS = 8 if _MANY_REGISTERS else 4  # of a tile, whose sums must all stay in registers
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)


def _pairing(order: list[int]) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        if not HAS_PAIRS:
            return arguments[0]  # never reached
        halves = call_llvm(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, *reversed(arguments))
        return builder.bitcast(shuffle(builder, halves, halves, order), FLOATS)

    return intrinsic(lambda typing, first, second: (vector(vector, vector), lower))


pair_neighbors = _pairing(list(range(2 * LANES)))  # This pairs the neighbours among 32 values in a row.
pair_lanes = _pairing([half // 2 + half % 2 * LANES for half in range(2 * LANES)])  # This pairs lane k with lane k.


def _tile(vectors: int, paired: bool) -> Any:
    """Build code that sets or adds to _ROWS x `vectors` vectors of a product. See `multiply` for its arguments."""

    def multiply_add(builder: Any, total: Any, a: Any, b: Any) -> Any:
        if paired and HAS_PAIRS:
            a, b = builder.bitcast(a, INTS), builder.bitcast(b, INTS)
            return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, a, b)
        return call_llvm(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, total)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, a_at, a_row, a_step, _, b_at, _, c_at, width, depth, adding = arguments

        def pointer(argument: int, start: Any, lanes: int, *offsets: tuple[Any, Any]) -> Any:
            for count, stride in offsets:
                count, stride = (start.type(n) if isinstance(n, int) else n for n in (count, stride))
                start = builder.add(start, builder.mul(count, stride))
            return address(context, builder, signature.args[argument], arguments[argument], start, lanes)[0]

        cells = [(row, column) for row in range(_ROWS) for column in range(vectors)]
        targets = [pointer(6, c_at, LANES, (row, width), (column, LANES)) for row, column in cells]
        totals = [cgutils.alloca_once_value(builder, ir.Constant(FLOATS, None)) for _ in cells]
        with builder.if_then(adding):
            for total, target in zip(totals, targets, strict=True):
                builder.store(builder.load(target, align=4), total)
        with cgutils.for_range(builder, depth) as loop:
            rights = [
                builder.load(pointer(4, b_at, LANES, (loop.index, width), (column, LANES)), align=4)
                for column in range(vectors)
            ]
            for total, (row, column) in zip(totals, cells, strict=True):
                single = builder.load(pointer(0, a_at, 1, (row, a_row), (loop.index, a_step)), align=4)
                left = shuffle(builder, single, single, [0] * LANES)
                builder.store(multiply_add(builder, builder.load(total), left, rights[column]), total)
        for total, target in zip(totals, targets, strict=True):
            builder.store(builder.load(total), target, align=4)

    @intrinsic
    def tile(
        typing: Any,
        a: Any,
        a_at: Any,
        a_row: Any,
        a_step: Any,
        b: Any,
        b_at: Any,
        c: Any,
        c_at: Any,
        width: Any,
        depth: Any,
        adding: Any,
    ) -> Any:
        whole = types.intp
        return types.void(a, whole, whole, whole, b, whole, c, whole, whole, whole, types.boolean), lower

    return tile


_narrow, _wide, _narrow_paired, _wide_paired = (_tile(n, paired) for paired in (False, True) for n in (1, 2))


@inline
def multiply(left: Memory, right: Memory, product: Memory, shape: Any, adding: bool, paired: bool) -> None:
    """Set or add to `product` [rows, width] the product of `left` [rows, depth] and `right` [depth, width].

    `left` is (memory, start, stride of rows, stride of depth); the others are (memory, start), and contiguous.
    `shape` is (rows, depth, width): rows and width are multiples of 16, and a pair counts once in the depth.
    """
    (a, a_start, a_row, a_step), (b, b_start), (c, c_start), (rows, depth, width) = left, right, product, shape
    wide = _MANY_REGISTERS and width % (2 * LANES) == 0
    for column in range(0, width, 2 * LANES if wide else LANES):
        for row in range(0, rows, _ROWS):
            a_at, b_at, c_at = a_start + row * a_row, b_start + column, c_start + row * width + column
            if HAS_PAIRS and paired and wide:
                _wide_paired(a, a_at, a_row, a_step, b, b_at, c, c_at, width, depth, adding)
            elif HAS_PAIRS and paired:
                _narrow_paired(a, a_at, a_row, a_step, b, b_at, c, c_at, width, depth, adding)
            elif wide:
                _wide(a, a_at, a_row, a_step, b, b_at, c, c_at, width, depth, adding)
            else:
                _narrow(a, a_at, a_row, a_step, b, b_at, c, c_at, width, depth, adding)
