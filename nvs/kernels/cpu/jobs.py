"""Sharing work between threads: in a kernel, `for job in jobs:` yields the numbers that no other thread has taken."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import RefType, iternext_impl
from numba.extending import NativeValue, lower_builtin, models, register_model, typeof_impl, unbox

_INT64 = ir.IntType(64)
_PADDING = (0,) * 14  # so that no two counters share a cache line


class Jobs:
    """The numbers from `first` up to `end`, each handed out once."""

    def __init__(self, first: int, end: int) -> None:
        self._counter = np.array([first, end, *_PADDING], np.int64)
        self.address = self._counter.ctypes.data

    def __bool__(self) -> bool:
        return bool(self._counter[0] < self._counter[1])

    def __iter__(self) -> Any:
        raise TypeError("jobs can be taken only inside a kernel")


class _JobsType(types.SimpleIteratorType):
    pass


_jobs_type = _JobsType("jobs", types.int64)
register_model(_JobsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _INT64.as_pointer()))
typeof_impl.register(Jobs)(lambda value, context: _jobs_type)


@unbox(_JobsType)
def _unbox(kind: Any, value: Any, unboxing: Any) -> Any:
    address = unboxing.pyapi.object_getattr_string(value, "address")
    counter = unboxing.builder.bitcast(unboxing.pyapi.long_as_voidptr(address), _INT64.as_pointer())
    unboxing.pyapi.decref(address)
    return NativeValue(counter)


@lower_builtin("iternext", _JobsType)
@iternext_impl(RefType.UNTRACKED)
def _next_job(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    job = builder.atomic_rmw("add", arguments[0], _INT64(1), "monotonic")
    count = builder.load(builder.gep(arguments[0], [_INT64(1)]), typ=_INT64)
    result.set_valid(builder.icmp_signed("<", job, count))
    result.yield_(job)
