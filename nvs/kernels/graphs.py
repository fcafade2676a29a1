"""This module replays a training step as a CUDA graph, which spares the host the cost of launching its kernels.

A graph repeats the launches that it captured, whatever the step's code would do now. So each graph is first replayed on
inputs that it has not seen, and is trusted only if a plain step from the same state has the same effect. After any
failure, all steps are taken plainly.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nvs import progress
from nvs.errors import is_out_of_memory
from nvs.resources import without_garbage_collection

StepFunction = Callable[..., Tensor]

_PLAIN_STEPS = 3  # before a capture: they load the kernels, and a kind of step that is rarer would not repay one
_MAX_GRAPHS = 32
# This is a share of the summed size of a step's changes. Atomic additions come in another order each time, and Adam
# magnifies that where a gradient is nearly zero. A stale photo or batch changes nearly everything.
_TOLERANCE = 0.02
_MAX_COMPARED = 1 << 20  # elements of a tensor; to compare all of a large model would take longer than ten steps


@dataclass
class _Graph:
    graph: "torch.cuda.CUDAGraph"
    inputs: list[Tensor]
    result: Tensor
    trusted: bool = False

    def replay(self, inputs: Sequence[Tensor]) -> Tensor:
        for fixed, given in zip(self.inputs, inputs, strict=True):
            fixed.copy_(given, non_blocking=True)
        self.graph.replay()
        return self.result.clone()  # The graphs share their memory, so the next replay may overwrite it.


class StepGraphs:
    """This takes steps on one device, and keeps a graph for each kind of step that recurs on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.enabled = device.type == "cuda"
        self.replays = 0  # of trusted graphs
        self._device = device
        self._graphs: dict[Hashable, _Graph] = {}
        self._uses: Counter[Hashable] = Counter()
        self._stream: torch.cuda.Stream | None = None

    def run(
        self,
        key: Hashable,
        step: StepFunction,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        noisy: Sequence[Tensor] = (),
    ) -> Tensor:
        """Return `step(*inputs)`, which must not wait for the device, draw random numbers or change the host's state.

        key     Everything else that the step depends on, other than the shapes of the inputs.
        inputs  All tensors that differ between steps. They need no gradients, and may be in pinned host memory.
        state   All tensors that the step changes in place. Call `clear` when any tensor that it uses is replaced.
        noisy   Those that are left out of `state` because rounding can decide how they change, so that two correct
                steps may differ. The check restores them, but does not compare them.
        """
        key = key, *((values.shape, values.dtype) for values in (*inputs, *state)), *map(Tensor.data_ptr, state)
        if key in self._graphs and self._graphs[key].trusted:
            self.replays += 1
            return self._graphs[key].replay(inputs)
        inputs = [values.to(self._device, non_blocking=True) for values in inputs]
        if key in self._graphs:
            return self._check(key, step, inputs, state, noisy)
        result = step(*inputs)
        if self.enabled and len(self._graphs) < _MAX_GRAPHS:
            self._uses[key] += 1
            if self._uses[key] >= _PLAIN_STEPS:
                try:
                    self._graphs[key] = self._capture(step, inputs)
                except Exception as error:  # from torch, Triton or the driver, with no base class in common
                    self._give_up(error)
        return result

    def clear(self) -> None:
        self._graphs.clear()
        self._uses.clear()

    def disable(self) -> bool:
        """Take all later steps plainly. Return whether this frees the memory of any graph."""
        had_graphs, self.enabled = bool(self._graphs), False
        self.clear()
        return had_graphs

    def _capture(self, step: StepFunction, inputs: Sequence[Tensor]) -> _Graph:
        """Nothing runs during a capture. `torch.cuda.graph` would first wait for the GPU and collect garbage."""
        fixed = [values.clone(memory_format=torch.contiguous_format) for values in inputs]
        pool = next((other.graph.pool() for other in self._graphs.values()), None)
        if pool is None:
            torch.cuda.empty_cache()  # A capture cannot take back the memory of earlier graphs.
        self._stream = self._stream or torch.cuda.Stream(self._device)
        # A collection could destroy the graph of an earlier run, which CUDA does not permit during a capture.
        with without_garbage_collection(), torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool, capture_error_mode="thread_local")  # Other threads go on uploading photos.
            try:
                result = step(*fixed)
            finally:
                graph.capture_end()
        return _Graph(graph, fixed, result)

    def _check(
        self,
        key: Hashable,
        step: StepFunction,
        inputs: Sequence[Tensor],
        state: Sequence[Tensor],
        noisy: Sequence[Tensor],
    ) -> Tensor:
        """Replay the graph, undo that, and take the same step plainly. Only the plain step counts."""
        try:
            replayed, changes = _replay_and_undo(self._graphs[key], inputs, state, noisy)
        except Exception as error:
            self._give_up(error)
        # This is outside the handler, because the error's traceback holds the graph and the copies of the state.
        result = step(*inputs)
        if not (self.enabled and result.isfinite().all()):
            return result
        sizes = [_distance(result, torch.zeros_like(result)), *changes]
        distances = map(_distance, replayed, [result, *map(_sample, state)])
        if all(distance <= _TOLERANCE * size for distance, size in zip(distances, sizes, strict=True)):
            self._graphs[key].trusted = any(changes)  # A step that was skipped proves nothing.
        else:
            self._give_up(RuntimeError("a replay did not match a plain step"))
        return result

    def _give_up(self, error: Exception) -> None:
        self.disable()
        if not is_out_of_memory(error):  # A model that fills the card keeps it busy without graphs.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
            progress.note(f"Going on without CUDA graphs, which only save time: {cause}.")


@torch.no_grad()
def _replay_and_undo(
    graph: _Graph, inputs: Sequence[Tensor], state: Sequence[Tensor], noisy: Sequence[Tensor]
) -> tuple[list[Tensor], list[float]]:
    """Return the replay's result followed by samples of the state that it left, and the size of its change to each."""
    before = [values.clone() for values in (*state, *noisy)]
    try:
        replayed = [graph.replay(inputs), *(_sample(values).clone() for values in state)]
        return replayed, list(map(_distance, replayed[1:], map(_sample, before)))
    finally:
        for values, saved in zip((*state, *noisy), before, strict=True):
            values.copy_(saved)


def _sample(values: Tensor) -> Tensor:
    """Return evenly spaced rows. The stride is odd, so that it does not keep to one feature of a flat table."""
    return values[:: values.numel() // _MAX_COMPARED | 1]


@torch.no_grad()
def _distance(first: Tensor, second: Tensor) -> float:
    """Return the summed absolute difference, which is infinite if only one of the two has a NaN somewhere."""
    if (first.isnan() != second.isnan()).any():
        return float("inf")
    return float((first - second).abs_().nansum())
