"""This module gives Numba 16-lane SIMD vectors: float32 for the formulas, and wrapping int32 for addresses.

Every operation has a form in generic LLVM instructions, which LLVM splits for AVX2 and NEON. A number that meets a
vector becomes float32 in every lane: nothing is silently computed in float64.

Four vectors can be `joined` into one of 64 lanes, which the same operations take. LLVM splits that too, and so
interleaves four independent chains of instructions. One long chain after another would fill the processor's scheduler
with instructions that wait.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen, config
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

CPU_FEATURES = (codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

LANES = 16
LANE_NUMBERS = np.arange(LANES, dtype=np.int32)
INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT, LANES)
_FUSE = ("contract",)  # multiply-adds may fuse; NaN and infinity keep their meaning

Vec = Any  # in annotations: a vector inside a kernel


class VectorType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


class MaskType(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"boolx{lanes}")


class IntegersType(types.Type):
    pass


integers = IntegersType("int32x16")
vector, mask = VectorType(LANES), MaskType(LANES)


@register_model(VectorType)
def _vector_model(manager: Any, kind: VectorType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(ir.FloatType(), kind.lanes))


@register_model(MaskType)
def _mask_model(manager: Any, kind: MaskType) -> Any:
    return models.PrimitiveModel(manager, kind, ir.VectorType(ir.IntType(1), kind.lanes))


register_model(IntegersType)(lambda manager, kind: models.PrimitiveModel(manager, kind, INTS))


def as_vector(context: Any, builder: Any, value: Any, kind: Any, lanes: int = LANES) -> Any:
    """Return a vector or mask of so many lanes, by repeating a shorter one or a number."""
    if not isinstance(kind, VectorType | MaskType):
        number = context.cast(builder, value, kind, types.float32)
        value = builder.insert_element(ir.Constant(ir.VectorType(number.type, 1), None), number, INT(0))
    count = value.type.count
    return value if count == lanes else shuffle(builder, value, value, [lane % count for lane in range(lanes)])


def shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def _floats(value: float, lanes: int = LANES) -> Any:
    return ir.Constant(ir.VectorType(ir.FloatType(), lanes), [float(np.float32(value))] * lanes)


def _ints(value: int, lanes: int = LANES) -> Any:
    return ir.Constant(ir.VectorType(INT, lanes), [value] * lanes)


def _widest(*kinds: Any) -> int:
    return max(getattr(kind, "lanes", LANES) for kind in kinds)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs, lanes = zip(arguments, signature.args, strict=True), _widest(*signature.args)
        return emit(builder, *(as_vector(context, builder, value, kind, lanes) for value, kind in pairs))

    return lower


def _binary_operator(function: Any, operand: Any, result: Any, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        fitting = all(isinstance(kind, operand | types.Number) for kind in (left, right))
        return result(_widest(left, right)) if fitting and operand in (type(left), type(right)) else None

    type_callable(function)(lambda context: typer)
    for kinds in ((operand, operand), (operand, types.Number), (types.Number, operand)):
        lower_builtin(function, *kinds)(_lowering(emit))


def _define_operators() -> None:
    for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            _binary_operator(
                function,
                VectorType,
                VectorType,
                lambda code, x, y, op=instruction: getattr(code, op)(x, y, flags=_FUSE),
            )
    for name, symbol in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
        _binary_operator(
            getattr(operator, name), VectorType, MaskType, lambda code, x, y, op=symbol: code.fcmp_ordered(op, x, y)
        )
    _binary_operator(operator.and_, MaskType, MaskType, lambda builder, x, y: builder.and_(x, y))
    type_callable(operator.neg)(lambda context: lambda value: value if isinstance(value, VectorType) else None)
    lower_builtin(operator.neg, VectorType)(_lowering(lambda builder, value: builder.fneg(value)))


_define_operators()


def _unary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, x: (VectorType(_widest(x))(x), _lowering(emit)))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, x, y: (VectorType(_widest(x, y))(x, y), _lowering(emit)))


def call_llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _llvm(name: str) -> Callable[..., Any]:
    return lambda builder, value: call_llvm(builder, f"llvm.{name}.v{value.type.count}f32", value.type, value)


def _polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    """Evaluate by Horner's rule. The constant term comes first."""
    total = _floats(coefficients[-1], x.type.count)
    for coefficient in coefficients[-2::-1]:
        total = builder.fadd(builder.fmul(total, x, flags=_FUSE), _floats(coefficient, x.type.count), flags=_FUSE)
    return total


_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits of a float32
_EXP2_NEAR_ZERO = (1.0, 0.69312419, 0.24024099, 0.05590642, 0.00958285)  # minimax on [-0.5, 0.5], to 3e-6
_EXP2_OF_FRACTION = (1.0, 0.69304484, 0.24128021, 0.05224247, 0.01342668)  # minimax on [0, 1], to 3e-6


def _by_vectors(builder: Any, name: str, operands: tuple[Any, ...], *settings: Any) -> Any:
    """Call an AVX-512 intrinsic, which LLVM would not split, on each 16 lanes of the `operands`."""
    results = []
    for start in range(0, operands[0].type.count, LANES):
        own = [shuffle(builder, operand, operand, list(range(start, start + LANES))) for operand in operands]
        unmasked = _floats(0), ir.IntType(LANES)(-1), INT(4)  # The 4 keeps the rounding mode.
        results.append(call_llvm(builder, f"llvm.x86.avx512.mask.{name}.ps.512", FLOATS, *own, *settings, *unmasked))
    return _concatenate(builder, *results)


def _concatenate(builder: Any, *vectors: Any) -> Any:
    if len(vectors) == 1:
        return vectors[0]
    low, high = (
        _concatenate(builder, *vectors[: len(vectors) // 2]),
        _concatenate(builder, *vectors[len(vectors) // 2 :]),
    )
    return shuffle(builder, low, high, list(range(2 * low.type.count)))


def _exp2(builder: Any, value: Any) -> Any:
    """The result is exact for whole numbers."""
    if "+avx512dq" in CPU_FEATURES:
        fraction = _by_vectors(builder, "reduce", (value,), INT(9))  # The 9 means value - floor(value).
        return _by_vectors(builder, "scalef", (_polynomial(builder, fraction, _EXP2_OF_FRACTION), value))
    rounder, shift = _floats(_ROUNDER, value.type.count), _ints(23, value.type.count)
    rounded = builder.fadd(value, rounder)
    fraction = builder.fsub(value, builder.fsub(rounded, rounder))
    mantissa = builder.bitcast(_polynomial(builder, fraction, _EXP2_NEAR_ZERO), shift.type)
    return builder.bitcast(builder.add(mantissa, builder.shl(builder.bitcast(rounded, shift.type), shift)), value.type)


def _log2(builder: Any, value: Any) -> Any:
    """Write the value as 2**exponent m with m near 1, and take ln m = 2 atanh((m - 1) / (m + 1)) by its series."""
    bits = builder.bitcast(value, INTS)
    exponent = builder.ashr(builder.sub(bits, _ints(int(np.float32(0.5**0.5).view(np.int32)))), _ints(23))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _ints(23))), FLOATS)
    ratio = builder.fdiv(builder.fsub(mantissa, _floats(1)), builder.fadd(mantissa, _floats(1)))
    series = _polynomial(builder, builder.fmul(ratio, ratio), tuple(2 / math.log(2) / odd for odd in (1, 3, 5, 7)))
    return builder.fadd(builder.fmul(ratio, series), builder.sitofp(exponent, FLOATS))


def _in_quads(*picks: int) -> list[int]:
    """Return a shuffle that does the same in each run of four lanes. All processors have cheap ones of these."""
    return [quad + pick for quad in range(0, LANES, 4) for pick in picks]


def _whole_quads(*picks: int) -> list[int]:
    return [4 * pick + lane for pick in picks for lane in range(4)]


# These four stages transpose 16 vectors. Each takes two vectors to two, and mixes those twice as far apart as the last.
BUTTERFLY = (
    (_in_quads(0, 16, 1, 17), _in_quads(2, 18, 3, 19)),
    (_in_quads(0, 1, 16, 17), _in_quads(2, 3, 18, 19)),
    *[(_whole_quads(0, 2, 4, 6), _whole_quads(1, 3, 5, 7))] * 2,
)


def _any_lane(builder: Any, flags: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(LANES)(0))


full = _unary(lambda builder, value: value)
absolute = _unary(_llvm("fabs"))
floor = _unary(_llvm("floor"))
sqrt = _unary(_llvm("sqrt"))
exp2 = _unary(_exp2)
log2 = intrinsic(lambda typing, x: (vector(vector), _lowering(_log2)))
any_lane = intrinsic(lambda typing, flags: (types.boolean(mask), _lowering(_any_lane)))
minimum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
maximum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))


@intrinsic
def where(typing: Any, flags: Any, x: Any, y: Any) -> Any:
    return VectorType(_widest(flags, x, y))(flags, x, y), _lowering(lambda builder, *given: builder.select(*given))


@intrinsic
def joined(typing: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    return VectorType(4 * LANES)(vector, vector, vector, vector), _lowering(_concatenate)


@intrinsic
def parts(typing: Any, whole: Any) -> Any:
    """Return the four vectors that were `joined`."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        picks = (list(range(start, start + LANES)) for start in range(0, 4 * LANES, LANES))
        vectors = [shuffle(builder, arguments[0], arguments[0], lanes) for lanes in picks]
        return context.make_tuple(builder, signature.return_type, vectors)

    return types.UniTuple(vector, 4)(VectorType(4 * LANES)), lower


@intrinsic
def lane_sums(typing: Any, vectors: Any) -> Any:
    """Return a vector whose lane k is the sum over the kth of up to 16 vectors. The other lanes are zero."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        level = cgutils.unpack_tuple(builder, arguments[0])
        for stage in BUTTERFLY:
            level += [_floats(0)] * (len(level) % 2)
            pairs = zip(level[::2], level[1::2], strict=True)
            level = [
                builder.fadd(*(shuffle(builder, first, second, picks) for picks in stage)) for first, second in pairs
            ]
        return level[0]

    return vector(vectors), lower


@intrinsic
def quad_sums(typing: Any, vectors: Any) -> Any:
    """Return a vector whose kth run of four lanes is the sum of the four such runs of the kth of four vectors."""

    def add_neighbors(builder: Any, first: Any, second: Any) -> Any:
        picks = ([lane // 4 * 8 + start + lane % 4 for lane in range(LANES)] for start in (0, 4))
        return builder.fadd(*(shuffle(builder, first, second, lanes) for lanes in picks))

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c, d = cgutils.unpack_tuple(builder, arguments[0])
        return add_neighbors(builder, add_neighbors(builder, a, b), add_neighbors(builder, c, d))

    return vector(vectors), lower


def _define_integer_operator(function: Any, instruction: str) -> None:
    """Define an operator with an int32 vector on the left, and a vector or one whole number on the right."""

    def typer(left: Any, right: Any) -> Any:
        return integers if left == integers and isinstance(right, IntegersType | types.Integer) else None

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = arguments
        if signature.args[1] != integers:
            number = context.cast(builder, right, signature.args[1], types.int32)
            single = builder.insert_element(ir.Constant(INTS, None), number, INT(0))
            right = shuffle(builder, single, single, [0] * LANES)
        return getattr(builder, instruction)(left, right)

    type_callable(function)(lambda context: typer)
    for right in (IntegersType, types.Integer):
        lower_builtin(function, IntegersType, right)(lower)


_INTEGER_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "and_": "and_", "xor": "xor", "lshift": "shl", "rshift": "ashr"
}  # fmt: skip
for _name, _instruction in _INTEGER_OPERATORS.items():
    _define_integer_operator(getattr(operator, _name), _instruction)


@intrinsic
def nonzero(typing: Any, value: Any) -> Any:
    return mask(integers), lambda context, builder, _, arguments: builder.icmp_signed("!=", arguments[0], _ints(0))


@intrinsic
def truncated(typing: Any, value: Any) -> Any:
    return integers(vector), lambda context, builder, signature, arguments: builder.fptosi(arguments[0], INTS)
