"""The training state is everything that training changes, and that a checkpoint holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nvs.distributed import Communicator
from nvs.models.load import reading_tensors
from nvs.models.method import Batch, Method, StepLoss, Trainer, TrainingSet
from nvs.project.corrections import Corrections
from nvs.project.runs import Run
from nvs.training.budget import Elapsed
from nvs.training.camera_opt.optimizer import CameraOptimizer
from nvs.training.photo_errors import PhotoErrors, PoorFit

# The names in state.safetensors of what is not the trainer's. The first is a prefix.
_CAMERAS, ELAPSED, _PHOTO_ERRORS = "adjustment.", "spent", "photo_errors"


@dataclass
class TrainingState:
    """This is the state of a run that has no photos of its own, as in pretraining."""

    trainer: Trainer
    elapsed: Elapsed

    @property
    def views(self) -> int:
        """The number of photos whose turns the steps take."""
        return 1

    def attach_to(self, batch: Batch) -> Batch:
        return batch

    def finish_batch(self, batch: Batch, losses: Sequence[StepLoss]) -> None:
        """Update all but the trainer, after its step."""

    def zero_grad(self) -> None:
        """Drop the gradients that are not the trainer's."""

    def poor_fits(self, comm: Communicator) -> list[PoorFit]:
        """All ranks must call this. It returns when all have."""
        comm.barrier()
        return []

    def corrections(self) -> Corrections:
        return Corrections.none()

    def state_tensors(self) -> dict[str, Tensor]:
        clock = torch.tensor([self.elapsed.steps, self.elapsed.seconds], dtype=torch.float64, device="cpu")
        return self.trainer.state() | {ELAPSED: clock}

    def model_tensors(self) -> dict[str, Tensor]:
        return self.trainer.model.tensors()


@dataclass
class ProjectState(TrainingState):
    """A run on a project also corrects its photos' cameras, and keeps each photo's error."""

    camera_optimizer: CameraOptimizer
    photo_errors: PhotoErrors

    @classmethod
    def fresh(cls, run: Run, data: TrainingSet, trainer: Trainer, start: Corrections, elapsed: Elapsed) -> Self:
        cameras = CameraOptimizer(run, data, start, trainer)
        return cls(trainer, elapsed, cameras, PhotoErrors(data.photos.views, data.device))

    @classmethod
    def load(cls, run: Run, method: Method, data: TrainingSet) -> Self:
        corrections, remedy = run.corrections, "remove it to resume from the run's model alone"
        with reading_tensors(run.state_path, method, data.device, remedy) as tensors:
            elapsed, photo_errors = pop_elapsed(tensors), tensors.pop(_PHOTO_ERRORS, None)
            cameras = {key.removeprefix(_CAMERAS): tensors.pop(key) for key in [*tensors] if key.startswith(_CAMERAS)}
            state = cls.fresh(run, data, method.resume(data, tensors), corrections, elapsed)
            state.camera_optimizer.load_state(cameras)
            if photo_errors is not None and photo_errors.shape == state.photo_errors.sums.shape:
                state.photo_errors.sums.copy_(photo_errors)
            return state

    @property
    def views(self) -> int:
        return len(self.photo_errors.views)

    def attach_to(self, batch: Batch) -> Batch:
        return self.camera_optimizer.attach_to(batch)

    def finish_batch(self, batch: Batch, losses: Sequence[StepLoss]) -> None:
        self.camera_optimizer.step(batch)
        self.photo_errors.add(batch, losses)

    def zero_grad(self) -> None:
        self.camera_optimizer.zero_grad()

    def poor_fits(self, comm: Communicator) -> list[PoorFit]:
        return self.photo_errors.poor_fits(comm)

    def corrections(self) -> Corrections:
        return self.camera_optimizer.corrections()

    def state_tensors(self) -> dict[str, Tensor]:
        cameras = {_CAMERAS + name: values for name, values in self.camera_optimizer.state().items()}
        return super().state_tensors() | cameras | {_PHOTO_ERRORS: self.photo_errors.sums}


def pop_elapsed(tensors: dict[str, Tensor]) -> Elapsed:
    steps, seconds = tensors.pop(ELAPSED).tolist()
    return Elapsed(int(steps), seconds)
