"""This module measures the memory and cores that this process may use. Cache sizes and thread counts follow them."""

import ctypes
import gc
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_ROOT = Path("/")
# For each version of cgroups, these are its files of limit and usage, and the prefix of the counters in memory.stat
# that include child groups.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
# These hold the microseconds of CPU time that a group may use in each period, and then the length of a period.
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def free_host_memory() -> int:
    """Return the free bytes, within any container's limit and `ulimit`. Each local rank gets an equal share."""
    if sys.platform != "linux":
        import psutil

        return psutil.virtual_memory().available // _local_ranks()
    free = min([1024 * _read_counters(_ROOT / "proc/meminfo")["MemAvailable:"], *_free_in_cgroups()])
    return max(0, min([free // _local_ranks(), *_free_under_ulimit()]))


def free_memory(device: "torch.device") -> int:
    """Return the bytes that tensors on the device can still take, counting what torch holds without using it."""
    if device.type != "cuda":
        return free_host_memory()
    from torch import cuda

    free, total = cuda.mem_get_info(device)
    allowed = int(cuda.get_per_process_memory_fraction(device) * total)
    return max(0, min(free + cuda.memory_reserved(device), allowed) - cuda.memory_allocated(device))


def usable_cores() -> int:
    """Count this rank's share of the cores that the affinity mask and any CPU quota allow, up to OMP_NUM_THREADS."""
    cores = min(scheduled_cores(), cpu_quota() or sys.maxsize) // _local_ranks()
    return max(1, min(cores, _requested_threads() or cores))


def scheduled_cores() -> int:
    """Count the cores that this process may run on, which is all that most libraries look at."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_quota() -> int | None:
    """Return the tightest limit on CPU time, such as that of `docker run --cpus`, in cores and rounded up."""
    limits = []
    for version, folder in _cgroups("cpu"):
        with suppress(OSError, ValueError):  # a group without this controller has no such files
            quota, period = " ".join((folder / name).read_text() for name in _QUOTA_FILES[version]).split()
            if quota not in ("max", "-1"):
                limits.append(math.ceil(int(quota) / int(period)))
    return min(limits, default=None)


def threads_within_memory(most: int, bytes_each: float) -> int:
    """Count the threads, from 1 to `most`, that fit into half of the free memory."""
    return max(1, min(most, int(free_host_memory() / 2 / bytes_each)))


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed in that thread's own arena, where the next step's threads cannot use it."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # musl has neither arenas nor this function
            ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Threads may overlap in this: only one that will switch collection on again switches it off."""
    if was_enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def torchrun_rank() -> int | None:
    """Return this process's rank if torchrun started it as one of several, and otherwise None."""
    return int(os.environ["RANK"]) if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ else None


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _requested_threads() -> int | None:
    """OMP_NUM_THREADS is a list with a number for each level of nesting. OpenMP ignores any other value."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost == "1" and "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun sets this without being asked
        return None
    return int(outermost) if outermost.isdecimal() else None


def _cgroups(controller: str) -> Iterator[tuple[int, Path]]:
    """Yield the version and folder of this process's cgroup and its ancestors. A container sees only some of them."""
    try:
        membership = os.fsdecode((_ROOT / "proc/self/cgroup").read_bytes())
    except OSError:
        return
    for line in membership.splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            version, mount = (1, f"sys/fs/cgroup/{controller}") if controllers else (2, "sys/fs/cgroup")
            group = PurePosixPath(name.lstrip("/"))
            yield from ((version, _ROOT / mount / each) for each in (group, *group.parents))


def _free_in_cgroups() -> Iterator[int]:
    """Yield the free bytes under each cgroup's limit. The page cache counts as free, since it can be evicted."""
    for version, folder in _cgroups("memory"):
        limit, use, prefix = _MEMORY_FILES[version]
        if (folder / limit).exists() and (most := (folder / limit).read_text().strip()) != "max":
            counters = _read_counters(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
            cached = sum(counters.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
            yield int(most) - int((folder / use).read_text()) + cached


def _free_under_ulimit() -> Iterator[int]:
    """Yield the free bytes under the limits on address space (`ulimit -v`) and on data (`ulimit -d`)."""
    import resource  # Windows has none

    for limit, use in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (most := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            lines = (_ROOT / "proc/self/status").read_bytes().splitlines()
            yield from (most - 1024 * int(line.split()[1]) for line in lines if line.startswith(use.encode()))


def _read_counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
