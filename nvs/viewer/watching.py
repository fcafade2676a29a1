"""Showing a run while it trains."""

from dataclasses import dataclass

from torch import Tensor

from nvs.distributed import Communicator
from nvs.models.base import Model
from nvs.models.method import Batch, Step, StepLoss, Trainer
from nvs.viewer.viewer import Viewer


@dataclass(frozen=True)
class Watched:
    """A learner that gives the viewer a turn after each step, when the model is whole and no kernel is running."""

    trainer: Trainer
    viewer: Viewer

    @property
    def model(self) -> Model:
        return self.trainer.model

    def prepare(self, batch: Batch) -> None:
        self.trainer.prepare(batch)

    def loss(self, step: Step) -> StepLoss:
        return self.trainer.loss(step)

    def apply_gradients(self, batch: Batch) -> None:
        self.trainer.apply_gradients(batch)
        self.viewer.watch(self.trainer.model)

    def recover_from_oom(self, comm: Communicator) -> str:
        return self.trainer.recover_from_oom(comm)

    def summary(self) -> dict[str, int]:
        return self.trainer.summary()

    def state(self) -> dict[str, Tensor]:
        return self.trainer.state()
