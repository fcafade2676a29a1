"""Showing a run while it trains."""

from dataclasses import dataclass

from torch import Tensor

from nvs.models.interface import Model
from nvs.models.learning import Batch, Learner, Step, StepLoss
from nvs.models.team import Team
from nvs.viewer.viewer import Viewer


@dataclass(frozen=True)
class Watched:
    """A learner that gives the viewer a turn after each step, when the model is whole and no kernel is running."""

    learner: Learner
    viewer: Viewer

    @property
    def model(self) -> Model:
        return self.learner.model

    def prepare(self, batch: Batch) -> None:
        self.learner.prepare(batch)

    def loss(self, step: Step) -> StepLoss:
        return self.learner.loss(step)

    def advance(self, batch: Batch) -> None:
        self.learner.advance(batch)
        self.viewer.watch(self.learner.model)

    def make_room(self, team: Team) -> str:
        return self.learner.make_room(team)

    def summary(self) -> dict[str, int]:
        return self.learner.summary()

    def state(self) -> dict[str, Tensor]:
        return self.learner.state()
