"""This module compiles formulas for a back end."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from nvs.kernels.formulas import operations
from nvs.kernels.formulas.operations import LOG2_E, Lanes, exp2


def _addcmul(value: Lanes, a: Lanes, b: Lanes) -> Lanes:
    return value + a * b


def _exp_of_sum(a: Lanes, b: Lanes) -> Lanes:
    return exp2((a + b) * LOG2_E)


# No back end has these operations, so kernels compose them from the others.
_COMPOSED: dict[object, Callable[..., Any]] = {operations.addcmul: _addcmul, operations.exp_of_sum: _exp_of_sum}


class Binder:
    """A binder rebuilds a formula, and all that it calls, so that their global names mean the back end's operations."""

    def __init__(
        self,
        jit: Callable[[FunctionType], Any],
        own_operations: object,
        constant: Callable[[Any], Any] = lambda value: value,
        extra_globals: dict[str, Any] | None = None,
    ) -> None:
        self._jit = jit
        self._operations = own_operations
        self._constant = constant
        self._extra_globals = extra_globals or {}
        self._bound: dict[Callable[..., Any], Any] = {}

    def __call__(self, formula: Callable[..., Any]) -> Any:
        formula = _COMPOSED.get(formula, formula)
        if formula.__module__ == operations.__name__:
            return getattr(self._operations, formula.__name__)
        if formula not in self._bound:
            scope = {"__name__": formula.__module__, **self._extra_globals}
            for name in formula.__code__.co_names:
                value = formula.__globals__.get(name)
                if isinstance(value, FunctionType):
                    scope[name] = self(value)
                elif isinstance(value, int | float | tuple):
                    scope[name] = self._constant(value)
            rebuilt = FunctionType(formula.__code__, scope)
            rebuilt.__annotations__ = formula.__annotations__
            self._bound[formula] = self._jit(rebuilt)
        return self._bound[formula]
