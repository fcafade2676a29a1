"""What each step of a run is to do, and taking a batch of them."""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from nvs.models.learning import Batch, Learner, Step, StepLoss
from nvs.models.team import ALONE, Team
from nvs.project.photos import AHEAD


def plan_step(seed: int, number: int, fraction: float, views: int) -> Step:
    """Each pass over the views has an order of its own. Nothing random is carried from one step to the next."""
    return Step(number, fraction, _view(seed, number, views), np.random.default_rng([seed, 0, number]))


def plan_batch(seed: int, first: int, fraction: float, views: int, size: int = 1, team: Team = ALONE) -> Batch:
    """`size` steps, from the number `first` on."""
    numbers = range(first, first + size)
    own = numbers[team.rank :: team.size][:AHEAD]
    coming = [number + AHEAD // len(own) * size for number in own]
    steps = [plan_step(seed, number, fraction, views) for number in numbers]
    return Batch(steps, team, [(number, _view(seed, number, views)) for number in coming])


def take_steps(learner: Learner, batch: Batch) -> list[StepLoss]:
    """Returns the losses of this rank's."""
    with batch.team.together():
        learner.prepare(batch)
        losses = [_with_gradients(learner.loss(step)) for step in batch.own]
    learner.advance(batch)
    return losses


def _with_gradients(loss: StepLoss) -> StepLoss:
    # A loss that is not finite makes every gradient NaN, and optimisers drop those: the step is skipped without a wait.
    # Giving `backward` that factor as an argument would make torch import sympy, which takes a third of a second.
    (loss.total * torch.rsub(loss.total.detach(), 1, alpha=0)).backward()
    return replace(loss, total=loss.total.detach())  # the graph holds a step's largest tensors


def _view(seed: int, number: int, views: int) -> int:
    return _order(seed, number // views, views)[number % views]


@lru_cache(maxsize=4)
def _order(seed: int, lap: int, views: int) -> list[int]:
    return np.random.default_rng([seed, 1, lap]).permutation(views).tolist()
