"""This module sets up the thread pools of torch, BLAS and OpenCV, once, when nvs is imported.

These libraries count the machine's cores and ignore a container's CPU quota. OpenMP's idle threads also spin by
default, which starves the threads of nvs's own kernels. Both are set through environment variables that a library reads
when it loads, so a torch that is loaded already is adjusted through its OpenMP runtime instead.
"""

import ctypes
import os
import sys
import threading
from functools import cache
from pathlib import Path

from nvs.resources import cpu_quota, scheduled_cores, usable_cores

_OMP_PAUSE_SOFT = 1


def configure_threads() -> None:
    """Fit the pools to the CPU quota and stop them spinning, but leave alone whatever the user has set."""
    torch, quota = sys.modules.get("torch"), cpu_quota()
    if quota is not None and quota < scheduled_cores() and not os.environ.get("OMP_NUM_THREADS"):
        os.environ["OMP_NUM_THREADS"] = str(usable_cores())
        if torch is not None:
            torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    if usable_cores() < scheduled_cores():
        os.environ.setdefault("OPENCV_FOR_THREADS_NUM", str(usable_cores()))
    if not os.environ.get("OMP_WAIT_POLICY"):
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
        if torch is not None:
            _stop_spinning()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_end_openmp_threads)


@cache
def _openmp_runtime() -> ctypes.CDLL | None:
    """Return a handle to the OpenMP runtime that torch has loaded."""
    extension = Path(sys.modules["torch._C"].__file__ or "")
    try:  # only Windows does not search a library's dependencies too
        return ctypes.CDLL(str(extension.parent / "lib" / "libiomp5md.dll" if os.name == "nt" else extension))
    except OSError:
        return None


def _stop_spinning() -> None:
    runtime = _openmp_runtime()
    if runtime is None:
        return
    if hasattr(runtime, "kmp_set_blocktime"):  # Intel's and LLVM's runtimes
        runtime.kmp_set_blocktime(0)
    elif hasattr(runtime, "GOMP_parallel"):
        _oversubscribe_libgomp(runtime)


def _oversubscribe_libgomp(runtime: ctypes.CDLL) -> None:
    """GNU's runtime has no call that changes its wait policy, but while it has more threads than there are cores, it
    spins 100 times before it sleeps instead of 300,000 (see GOMP_SPINCOUNT in its manual). So this starts one empty
    parallel region of that size, on a thread that then sleeps for good and thereby keeps its team alive."""
    started = threading.Event()

    def keep_a_team() -> None:
        try:
            runtime.GOMP_parallel(runtime.omp_get_thread_num, None, scheduled_cores() + 1, 0)
        finally:
            started.set()
        threading.Event().wait()

    threading.Thread(target=keep_a_team, name="nvs-idle-team", daemon=True).start()
    started.wait()


def _end_openmp_threads() -> None:
    """After a fork, GNU's runtime would wait for ever for threads that the child does not have. Ending them first
    makes both processes start new ones when they next need them."""
    runtime = _openmp_runtime() if "torch._C" in sys.modules else None
    if runtime is not None and hasattr(runtime, "omp_pause_resource_all") and not hasattr(runtime, "kmp_set_blocktime"):
        runtime.omp_pause_resource_all(_OMP_PAUSE_SOFT)
