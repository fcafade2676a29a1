"""This module compiles CPU kernels, and runs them on all cores.

Kernels release the interpreter lock and run on ordinary threads, each of which takes numbered jobs until none are
left. Numba's own thread pools are not used: one aborts when two threads launch kernels, and another needs libgomp
and changes torch's thread count.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import event
from numba.core.imputils import RefType, iternext_impl
from numba.extending import NativeValue, lower_builtin, models, register_model, typeof_impl, unbox

from nvs import progress
from nvs.kernels.cpu.runtime import simd
from nvs.kernels.cpu.runtime.cache import KernelCache
from nvs.kernels.formulas.binding import Binder
from nvs.resources import without_garbage_collection

# Without Numba's runtime a kernel cannot allocate, and passing it an array costs no atomic reference count.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_INT64 = ir.IntType(64)
_PADDING = (0,) * 14  # so that no two counters share a cache line


class Jobs:
    """In a kernel, `for job in jobs:` yields those numbers from `first` up to `end` that no other thread has taken."""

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


@cache
def _thread_pool(process_id: int) -> ThreadPoolExecutor:
    """Threads start when first needed. A forked process inherits none of them, and so needs a pool of its own."""
    return ThreadPoolExecutor(max_workers=1024, thread_name_prefix="nvs-kernel")


def inline(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels call."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)(function)


def unrolled(count: int, body: Any) -> Any:
    """Return a function like `body(index, carried, given)` that runs it for `count` indices, a power of two.

    Each call returns the next one's `carried`. LLVM unrolls only short loops by itself, and only straight code lets it
    keep a scratch area in registers.
    """
    if count == 1:
        return body
    half, half_count = unrolled(count // 2, body), count // 2
    return inline(lambda index, carried, given: half(index + half_count, half(index, carried, given), given))


bind = Binder(inline, simd)


class _CompilationNotice(event.Listener):
    """This says once why the first run is slow. Numba sends no event for a kernel that it finds on disk."""

    given = False

    def on_start(self, _: Any) -> None:
        if not self.given:
            self.given = True
            progress.note("Compiling the CPU kernels. This takes under a minute, and only the first time.")

    def on_end(self, _: Any) -> None:
        pass


_notice = _CompilationNotice()


class Kernel:
    """This decorates `function(jobs, ...)`, which loops over its Jobs.

    Call it with the other arguments, and then `jobs=` their number. Contiguous tensors arrive as flat arrays.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        if function.__closure__:
            raise TypeError("a kernel cannot be a closure, because the cache knows it by its name alone")
        self.compiled = numba.njit(nogil=True, **_OPTIONS)(function)
        self.compiled._cache = KernelCache(function)

    def __call__(self, *arguments: Any, jobs: int) -> None:
        flat = [value.detach().view(-1).numpy() if isinstance(value, torch.Tensor) else value for value in arguments]
        threads = max(1, min(torch.get_num_threads(), jobs))
        shares = [Jobs(jobs * share // threads, jobs * (share + 1) // threads) for share in range(threads)]
        if not self.compiled.overloads:
            # The compiler makes so many objects that collections would take a tenth of its time.
            with event.install_listener("numba:compile", _notice), without_garbage_collection():
                self.compiled.compile(tuple(numba.typeof(value) for value in (shares[0], *flat)))

        def work(own: int) -> None:
            """Neighbouring jobs touch the same memory, so a thread keeps to its own run of them while that lasts."""
            for share in filter(None, shares[own:] + shares[:own]):
                self.compiled(share, *flat)

        others = [_thread_pool(os.getpid()).submit(work, own) for own in range(1, threads)]
        try:
            work(0)
        finally:
            # A thread that has not woken yet would find no job left.
            wait([other for other in others if not other.cancel()])
