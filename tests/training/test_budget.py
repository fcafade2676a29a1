import pytest
import torch

from nvs.distributed import Communicator
from nvs.errors import NvsError
from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.registry import METHODS, make_method
from nvs.training.budget import Budget, parse_duration
from nvs.training.loop import plan_batch, plan_step
from nvs.training.options import fit_size_to_budget


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("5m", 300), ("1h30m", 5400), ("2 min", 120), ("1.5M", 90), (12.5, 12.5)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "5", "0s", "-3s", "5ms", "1,5m", "m", 0, float("nan"), float("inf")])
def test_what_is_not_clearly_a_duration_is_refused(text):
    with pytest.raises(NvsError, match="90s"):
        parse_duration(text)


def test_a_budget_reads_as_people_say_it():
    budgets = Budget(None, 90), Budget(None, 600), Budget(3000, None)
    assert [str(budget) for budget in budgets] == ["1 min 30 s", "10 min", "3,000 steps"]


def test_every_epoch_visits_every_view_in_a_new_order():
    epochs = [[plan_step(0, epoch * 9 + turn, 0, 9).view for turn in range(9)] for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(9))
    assert epochs[0] != epochs[1]


@pytest.mark.parametrize(("size", "rank", "ranks"), [(1, 0, 1), (3, 0, 1), (8, 5, 8), (16, 1, 2)])
def test_each_of_a_ranks_photos_is_prefetched_shortly_before_its_turn(size, rank, ranks):
    batches = [plan_batch(0, size * number, 0, 50, size, Communicator(rank, ranks)) for number in range(30)]
    announced, turns = (
        [pair for batch in batches for pair in batch.upcoming],
        [step for batch in batches for step in batch.local_steps],
    )
    lead = len(turns) - len(following := [(step.number, step.view) for step in turns if step.number >= announced[0][0]])
    assert 0 < lead <= 8 and announced[: len(following)] == following


@pytest.mark.parametrize("name", [name for name, kind in METHODS.items() if kind().small()])
def test_size_and_budget_follow_each_other(name):
    paper, none, cpu, gpu = make_method(name), None, torch.device("cpu"), torch.device("cuda")
    whole = Budget(paper.traits.paper_steps, None)
    for budget in (none, Budget(200, None), Budget(None, 60)):
        assert fit_size_to_budget(paper, None, budget, gpu) == (paper.small(), budget)
    # A day of one GPU is enough for a scene. Pretraining takes the papers a week or more, and SRT's many TPUs.
    days = 120 if name == "srt" else 7 if isinstance(paper, FeedForwardMethod) else 1
    for budget in (whole, Budget(None, days * 24 * 3600)):
        assert fit_size_to_budget(paper, None, budget, gpu) == (paper, budget)
        assert fit_size_to_budget(paper, "small", budget, gpu)[0] == paper.small()
        assert fit_size_to_budget(paper, None, budget, cpu)[0] == paper.small()
    assert fit_size_to_budget(paper, "paper", none, gpu) == (paper, whole)
    with pytest.raises(NvsError, match="Give --steps or --time"):
        fit_size_to_budget(paper, "paper", none, cpu)
