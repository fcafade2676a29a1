"""A CUDA graph is used only where it does what a plain step does. The mock freezes a step as a real capture would."""

import gc
import weakref

import pytest
import torch

from nvs.kernels.device_values import pinned, upload
from nvs.kernels.graphs import StepGraphs
from tests.kernels.gpu.mock_cuda import CUDA, mock_cuda
from tests.support.notes import collected_notes

pytest.importorskip("triton", reason="Triton has no build for this system")

STEPS = 10


def take_steps(read_factor):
    """Each step adds its number times a factor, which is that number too. Returns the graphs, and the notes."""
    with mock_cuda(), collected_notes() as notes:
        graphs, total = StepGraphs(CUDA), torch.zeros(1, device=CUDA)
        results = []
        for number in range(STEPS):

            def step(given, number=number):
                return total.add_(given * read_factor(given, number)) * 2

            results.append(graphs.run("step", step, [pinned([number], CUDA)], [total]))
        sums = [sum(number**2 for number in range(count + 1)) for count in range(STEPS)]
        assert torch.cat(results).tolist() == [2 * each for each in sums]
    return graphs, notes


def test_a_sound_step_is_replayed():
    graphs, notes = take_steps(lambda given, _: given)
    assert (graphs.replays, notes) == (STEPS - 4, [])


@pytest.mark.parametrize(
    ("read_factor", "cause"),
    [
        (lambda _, number: number, "did not match"),
        (lambda given, _: given.item(), "cannot wait"),
        (lambda _, number: upload([number], CUDA), "from the host"),
    ],
)
def test_any_other_step_is_taken_plainly(read_factor, cause):
    graphs, (note,) = take_steps(read_factor)
    assert (graphs.replays, graphs.enabled) == (0, False)
    assert cause in note


def test_a_check_that_runs_out_of_memory_costs_nothing_but_the_graph(monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("nvs.kernels.graphs._distance", no_room)
    graphs, notes = take_steps(lambda given, _: given)
    assert (graphs.replays, notes) == (0, [])


def test_the_plain_step_after_a_failed_check_has_the_memory_back(monkeypatch):
    """Otherwise it would run out of memory too, and the trainer would shrink the model for a graph's sake."""
    held, alive = [], []

    def no_room(graph, *_):
        copy = torch.zeros(1, device=CUDA)
        held.extend(map(weakref.ref, (graph.graph, copy)))
        raise torch.OutOfMemoryError

    def read_factor(given, _):
        alive.extend(each() is not None for each in held)
        return given

    monkeypatch.setattr("nvs.kernels.graphs._replay_and_undo", no_room)
    take_steps(read_factor)
    assert alive and not any(alive)


def test_a_graph_that_does_nothing_is_given_up(monkeypatch):
    monkeypatch.setattr("nvs.kernels.graphs._Graph.replay", lambda _, inputs: torch.zeros_like(inputs[0]))
    graphs, (note,) = take_steps(lambda given, _: given)
    assert not graphs.enabled and "did not match" in note


def test_no_garbage_is_collected_during_a_capture():
    collecting = []

    def read_factor(given, _):
        if torch.cuda.is_current_stream_capturing():
            collecting.append(gc.isenabled())
        return given

    take_steps(read_factor)
    assert collecting == [False] and gc.isenabled()


def test_noisy_state_is_restored_but_not_compared():
    with mock_cuda():
        graphs, total, noisy = StepGraphs(CUDA), torch.zeros(1, device=CUDA), torch.zeros(1, device=CUDA)
        for number in range(4):

            def step(given, number=number):
                noisy.add_(number)
                return total.add_(given) + 1

            graphs.run("step", step, [pinned([1], CUDA)], [total], [noisy])
        assert graphs.enabled and (total.item(), noisy.item()) == (4, 6)


def test_a_step_that_changes_nothing_does_not_vouch_for_a_graph():
    with mock_cuda():
        graphs, total = StepGraphs(CUDA), torch.zeros(1, device=CUDA)
        for _ in range(STEPS):
            graphs.run("step", lambda given: total.add_(given) + 1, [pinned([0], CUDA)], [total])
    assert (graphs.replays, graphs.enabled) == (0, True)
