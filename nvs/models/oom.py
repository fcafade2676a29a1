"""Trainers that sample rays use these two helpers to go on when memory runs out."""

from collections.abc import Callable

from nvs.distributed import Communicator
from nvs.models.method import TrainingSet
from nvs.models.optimizer import Optimizer


def try_to_grow(grow: Callable[[], None], undo: Callable[[], None], optimizer: Optimizer, comm: Communicator) -> bool:
    """Enlarge a model's parameters on all ranks. If any rank lacks the memory, all `undo` that and return False."""
    try:
        with comm.sharing_oom():
            grow()
            optimizer.adopt()
    except MemoryError:
        undo()
        optimizer.adopt()
        return False
    return True


def halve_rays(rays: int, min_rays: int, optimizer: Optimizer, data: TrainingSet | None = None) -> tuple[int, str]:
    """Drop the unfinished batch and shrink any photo cache. Return the new rays per step, and a note for the user."""
    if rays <= min_rays:
        raise MemoryError
    if data is not None:
        data.photos.release()
    optimizer.zero_grad()
    rays = max(min_rays, rays // 2)
    return rays, f"Going on with at most {rays:,} rays a step."
