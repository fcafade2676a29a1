"""A 16-lane int32 vector for Numba, for computing addresses. Its arithmetic wraps."""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nvs.kernels.cpu.simd import INT, INTS, LANES, shuffle, vector


class IntegersType(types.Type):
    pass


integers = IntegersType("int32x16")
register_model(IntegersType)(lambda manager, kind: models.PrimitiveModel(manager, kind, INTS))


def _define_operator(function: Any, instruction: str) -> None:
    """A vector on the left; a vector or one whole number on the right."""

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
    _define_operator(getattr(operator, _name), _instruction)


@intrinsic
def truncated(typing: Any, value: Any) -> Any:
    return integers(vector), lambda context, builder, signature, arguments: builder.fptosi(arguments[0], INTS)
