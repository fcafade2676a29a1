"""This module gives Numba 16-lane SIMD vectors: float32 for the formulas, and wrapping int32 for addresses.

Only generic LLVM instructions are used, so LLVM splits a vector for AVX2 and NEON. A number that meets a vector
becomes float32 in every lane: nothing is silently computed in float64.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
INT = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(INT, LANES)
_BITS = ir.VectorType(ir.IntType(1), LANES)
_FUSE = ("contract",)  # multiply-adds may fuse; NaN and infinity keep their meaning

Vec = Any  # in annotations: a vector inside a kernel


class VectorType(types.Type):
    pass


class MaskType(types.Type):
    pass


class IntegersType(types.Type):
    pass


integers = IntegersType("int32x16")
vector = VectorType("float32x16")
mask = MaskType("boolx16")
register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))
register_model(MaskType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _BITS))
register_model(IntegersType)(lambda manager, kind: models.PrimitiveModel(manager, kind, INTS))


def as_vector(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Return vectors and masks as they are, and a number in every lane."""
    if kind in (vector, mask):
        return value
    number = context.cast(builder, value, kind, types.float32)
    single = builder.insert_element(ir.Constant(FLOATS, None), number, INT(0))
    return builder.shuffle_vector(single, single, ir.Constant(INTS, None))


def shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(picks)), picks))


def _floats(value: float) -> Any:
    return ir.Constant(FLOATS, [float(np.float32(value))] * LANES)


def _ints(value: int) -> Any:
    return ir.Constant(INTS, [value] * LANES)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = zip(arguments, signature.args, strict=True)
        return emit(builder, *(as_vector(context, builder, value, kind) for value, kind in pairs))

    return lower


def _binary_operator(function: Any, operand: Any, result: Any, emit: Callable[..., Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        fitting = all(kind == operand or isinstance(kind, types.Number) for kind in (left, right))
        return result if fitting and operand in (left, right) else None

    type_callable(function)(lambda context: typer)
    own = type(operand)
    for kinds in ((own, own), (own, types.Number), (types.Number, own)):
        lower_builtin(function, *kinds)(_lowering(emit))


def _define_operators() -> None:
    for name, instruction in (("add", "fadd"), ("sub", "fsub"), ("mul", "fmul"), ("truediv", "fdiv")):
        for function in (getattr(operator, name), getattr(operator, f"i{name}")):
            _binary_operator(
                function, vector, vector, lambda builder, x, y, op=instruction: getattr(builder, op)(x, y, flags=_FUSE)
            )
    for name, symbol in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="), ("eq", "==")):
        _binary_operator(
            getattr(operator, name), vector, mask, lambda builder, x, y, op=symbol: builder.fcmp_ordered(op, x, y)
        )
    _binary_operator(operator.and_, mask, mask, lambda builder, x, y: builder.and_(x, y))
    type_callable(operator.neg)(lambda context: lambda value: vector if value == vector else None)
    lower_builtin(operator.neg, VectorType)(_lowering(lambda builder, value: builder.fneg(value)))


_define_operators()


def _unary(emit: Callable[..., Any], result: Any = vector) -> Any:
    return intrinsic(lambda typing, x: (result(x), _lowering(emit)))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, x, y: (vector(x, y), _lowering(emit)))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(FLOATS, [FLOATS])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v16f32"), [value])

    return emit


def _polynomial(builder: Any, x: Any, coefficients: tuple[float, ...]) -> Any:
    """Evaluate by Horner's rule. The constant term comes first."""
    total = _floats(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = builder.fadd(builder.fmul(total, x, flags=_FUSE), _floats(coefficient), flags=_FUSE)
    return total


_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits of a float32
_EXP2_NEAR_ZERO = (1.0, 0.69312419, 0.24024099, 0.05590642, 0.00958285)  # minimax on [-0.5, 0.5], to 3e-6


def _exp2(builder: Any, value: Any) -> Any:
    """The result is exact for whole numbers."""
    rounded = builder.fadd(value, _floats(_ROUNDER))
    fraction = builder.fsub(value, builder.fsub(rounded, _floats(_ROUNDER)))
    mantissa = builder.bitcast(_polynomial(builder, fraction, _EXP2_NEAR_ZERO), INTS)
    return builder.bitcast(builder.add(mantissa, builder.shl(builder.bitcast(rounded, INTS), _ints(23))), FLOATS)


def _log2(builder: Any, value: Any) -> Any:
    """Write the value as 2**exponent m with m near 1, and take ln m = 2 atanh((m - 1) / (m + 1)) by its series."""
    bits = builder.bitcast(value, INTS)
    exponent = builder.ashr(builder.sub(bits, _ints(int(np.float32(0.5**0.5).view(np.int32)))), _ints(23))
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _ints(23))), FLOATS)
    ratio = builder.fdiv(builder.fsub(mantissa, _floats(1)), builder.fadd(mantissa, _floats(1)))
    series = _polynomial(builder, builder.fmul(ratio, ratio), tuple(2 / math.log(2) / odd for odd in (1, 3, 5, 7)))
    return builder.fadd(builder.fmul(ratio, series), builder.sitofp(exponent, FLOATS))


def _pair_sums(builder: Any, first: Any, second: Any) -> Any:
    even, odd = (shuffle(builder, first, second, list(range(start, 2 * LANES, 2))) for start in (0, 1))
    return builder.fadd(even, odd)


def _any_lane(builder: Any, flags: Any) -> Any:
    return builder.icmp_unsigned("!=", builder.bitcast(flags, ir.IntType(LANES)), ir.IntType(LANES)(0))


full = _unary(lambda builder, value: value)
absolute = _unary(_llvm("fabs"))
floor = _unary(_llvm("floor"))
sqrt = _unary(_llvm("sqrt"))
exp2 = _unary(_exp2)
log2 = _unary(_log2)
any_lane = _unary(_any_lane, types.boolean)
minimum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))
maximum = _binary(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y))
where = intrinsic(lambda typing, flags, x, y: (vector(flags, x, y), _lowering(lambda builder, *a: builder.select(*a))))


@intrinsic
def lane_sums(typing: Any, vectors: Any) -> Any:
    """Return a vector whose lane k is the sum over the kth of up to 16 vectors. The other lanes are zero."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        level = cgutils.unpack_tuple(builder, arguments[0])
        for _ in range(4):
            level += [_floats(0)] * (len(level) % 2)
            level = [_pair_sums(builder, *level[start : start + 2]) for start in range(0, len(level), 2)]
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


for _name, _instruction in (("add", "add"), ("mul", "mul"), ("and_", "and_"), ("xor", "xor"), ("rshift", "ashr")):
    _define_integer_operator(getattr(operator, _name), _instruction)


@intrinsic
def truncated(typing: Any, value: Any) -> Any:
    return integers(vector), lambda context, builder, signature, arguments: builder.fptosi(arguments[0], INTS)
