"""How much memory and how many cores this process may take. Caches, caps and numbers of threads follow from them."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

_ROOT = Path("/")
# For each version of control groups, by its controller's name: its folder, its files of limit and use, and what
# memory.stat puts before the figures that include the groups below.
_GROUP_FILES = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def free_host_memory() -> int:
    """Bytes, within any container's limit. The ranks of a job that share this machine get a share each."""
    if sys.platform == "linux":
        free = min([1024 * _figures(_ROOT / "proc/meminfo")["MemAvailable:"], *_room_in_control_groups()])
    else:
        import psutil

        free = psutil.virtual_memory().available
    return max(free, 0) // _local_ranks()


def free_memory(device: "torch.device") -> int:
    """Bytes that tensors on the device can still take, counting what torch holds without using it."""
    if device.type != "cuda":
        return free_host_memory()
    from torch import cuda

    return cuda.mem_get_info(device)[0] + cuda.memory_reserved(device) - cuda.memory_allocated(device)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, cores // _local_ranks())


def affordable_threads(most: int, bytes_each: float) -> int:
    """From 1 to `most`: as many as fit into half of what is free."""
    return max(1, min(most, int(free_host_memory() / 2 / bytes_each)))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _room_in_control_groups() -> Iterator[int]:
    """Under each limit on this process's group or one above it. Cached files count as free, since they give way."""
    membership = _ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        controller = "memory" if "memory" in controllers.split(",") else controllers
        if controller not in _GROUP_FILES:
            continue
        mount, limit, use, prefix = _GROUP_FILES[controller]
        group = PurePosixPath(name.lstrip("/"))
        for folder in (_ROOT / mount / each for each in (group, *group.parents)):  # a container sees only some
            if (folder / limit).exists() and (most := (folder / limit).read_text().strip()) != "max":
                figures = _figures(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                cached = sum(figures.get(f"{prefix}{kind}_file", 0) for kind in ("active", "inactive"))
                yield int(most) - int((folder / use).read_text()) + cached


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
