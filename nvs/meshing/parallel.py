"""This module works on several views at once, so that the other cores are not idle between the kernels of one."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import copy_context

import torch

from nvs.pipelining import Item, Result, map_ahead

_CPU = torch.device("cpu")
_MAX_THREADS = 3  # Each holds a view's images, and the kernels spread over all cores in any case.


def map_views(
    function: Callable[[Item], Result], items: Iterable[Item], device: torch.device = _CPU
) -> Iterator[Result]:
    """Like `map`. The `items` are drawn on this thread, so they may come from a model or a cache of photos.

    `function` must change nothing that it shares. If its tensors are on a GPU, it runs on this thread too.
    """
    threads, context = min(torch.get_num_threads(), _MAX_THREADS), copy_context()
    if threads == 1 or device.type != "cpu":
        return map(function, items)
    return map_ahead(lambda item: context.copy().run(function, item), items, threads)
