"""What the training loop knows of a method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, ClassVar, NoReturn, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from nvs.distributed import SINGLE_PROCESS, Communicator
from nvs.errors import NvsError
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import evenly_spaced, median_view_count
from nvs.models.base import Model
from nvs.project.photos import PhotoCache

_ENOUGH_WITNESSES = 100  # more photos of one place show no more detail there
_SAMPLED_POINTS = 200
_FEW_PHOTOS, _VISITS = 200, 8


@dataclass(frozen=True)
class TrainingSet:
    photos: PhotoCache  # the training views alone
    points: np.ndarray  # [N, 3] sparse points; N may be 0
    point_colors: np.ndarray  # [N, 3] uint8
    has_alpha: bool
    has_poses: bool = True  # if not, all cameras stand in one place, and face a scene about one unit away

    @property
    def device(self) -> torch.device:
        return self.photos.device

    def useful_pixels(self, steps: float = math.inf) -> float:
        """The capture's size, for a run of so many `steps`. Empty and ignored pixels do not count.

        Nor do photos that only repeat others, or that the run has no time to come back to.
        """
        return self._solid_pixels * min(self._distinct_photos, max(_FEW_PHOTOS, steps / _VISITS))

    @cached_property
    def _solid_pixels(self) -> float:
        """In a typical photo."""
        shares = []
        for photo in self.photos.iterate(self.photos.sample[::3]):
            solid = (
                photo.pixels[3] > 0 if len(photo.pixels) == 4 else torch.ones_like(photo.pixels[0], dtype=torch.bool)
            )
            shares.append(int((solid if photo.mask is None else solid & photo.mask).sum()) / solid.numel())
        return fmean(view.camera.width * view.camera.height for view in self.photos.views) * max(fmean(shares), 0.01)

    @cached_property
    def _distinct_photos(self) -> float:
        return len(self.photos.views) * _ENOUGH_WITNESSES / self._witnesses()

    def _witnesses(self) -> float:
        """How many photos show a typical place, if that is more than enough. Without points, all are taken to."""
        cameras = [view.camera for view in self.photos.views]
        if len(cameras) <= _ENOUGH_WITNESSES or not len(self.points):
            return max(len(cameras), _ENOUGH_WITNESSES)
        depth = float(np.median(typical_depths([cameras[index] for index in self.photos.sample], self.points)))
        points = self.points[evenly_spaced(len(self.points), _SAMPLED_POINTS)]
        return max(median_view_count(cameras, points, depth), _ENOUGH_WITNESSES)


class ExposureModel(Protocol):
    """How each photo's exposure, white balance and vignetting differ from the scene's own colours."""

    def gains(self, views: Tensor, squared_radii: Tensor) -> Tensor:
        """Differentiable factors [3, ...] on the scene's colour, for pixels of the training views `views` [...].

        `squared_radii` [...] are from the principal point, with half the picture's diagonal as 1. The two broadcast.
        """
        ...

    def look(self, view: int) -> Tensor:
        """The same for a whole photo, as the five differentiable numbers that `expose_planes` takes."""
        ...


@dataclass(frozen=True)
class Step:
    number: int  # from 0
    fraction: float  # of the budget, spent before this step; every schedule runs on this
    view: int  # the photo whose turn it is
    random: np.random.Generator  # follows from the seed and the number alone, so that resuming changes nothing
    poses: Tensor | None = None  # float32 [views, 4, 4], differentiable: to use in place of the photos' own
    appearance: ExposureModel | None = None

    @property
    def expected_steps(self) -> float:
        """The number of steps in the whole run, if it goes on at its pace so far."""
        return self.number / self.fraction if self.fraction else 1.0


@dataclass(frozen=True)
class Batch:
    """Consecutive steps that all start from the same model, and are dealt out to the ranks in turn. Usually one."""

    steps: Sequence[Step]
    comm: Communicator = SINGLE_PROCESS
    upcoming: Sequence[tuple[int, int]] = ()  # the number and view of steps that this rank takes soon, to read ahead

    @property
    def local_steps(self) -> Sequence[Step]:
        return self.steps[self.comm.rank :: self.comm.size]

    @property
    def first(self) -> Step:
        return self.steps[0]

    @property
    def number(self) -> int:
        """How many batches came before, if all were this large."""
        return self.first.number // len(self.steps)


@dataclass(frozen=True)
class StepLoss:
    total: Tensor  # what to minimise
    squared_error: Tensor  # of colour, for the display
    # For a step that draws rays from many photos, and not from `Step.view` alone: their views [R], and their squared
    # errors [R], which are zero for ignored pixels.
    rays: tuple[Tensor, Tensor] | None = None


class Trainer(Protocol):
    """A model in training.

    For each batch the loop calls `prepare`; then `loss` and its backward pass for each of this rank's steps; and then
    `advance`. Only that and `make_room` may call the team. Between batches, all ranks have one state.
    """

    @property
    def model(self) -> Model: ...

    def prepare(self, batch: Batch) -> None: ...

    def loss(self, step: Step) -> StepLoss: ...

    def apply_gradients(self, batch: Batch) -> None:
        """Apply the gradients of all ranks, and react to progress."""
        ...

    def recover_from_oom(self, comm: Communicator) -> str:
        """Memory ran out during a batch. Forget that batch, need less from now on, and say how, in a sentence.

        Raises MemoryError if nothing is left to give up.
        """
        ...

    def summary(self) -> dict[str, int]:
        """Counts worth showing and logging, such as the number of splats."""
        ...

    def state(self) -> dict[str, Tensor]:
        """All that `Method.resume` needs to go on exactly as this would have."""
        ...


@dataclass(frozen=True)
class NoOpTrainer:
    """The learner of a method that takes no steps."""

    model: Model
    counts: dict[str, int]

    def summary(self) -> dict[str, int]:
        return self.counts

    def state(self) -> dict[str, Tensor]:
        return self.model.tensors()

    def _refuse(self, argument: object, /) -> NoReturn:
        raise NvsError("This run's method takes no steps, but its config.json asks for some. Run `nvs train` again.")

    prepare = loss = apply_gradients = recover_from_oom = _refuse


@dataclass(frozen=True)
class Traits:
    """What `train` must know of a method before it starts."""

    takes_steps: bool = True  # if not, `start` makes the finished model, and nothing is fitted
    finds_poses: bool = False  # it fits them by default, and can start without any
    has_own_appearance: bool = False  # so exposure is not fitted by default
    kernels: str = "fields"  # the group of GPU kernels that it runs on: see nvs.kernels.devices
    paper_steps: int = 30_000  # for a `Shrinkable` method, the length of its paper's schedule
    paper_hours: float = 1.0  # and roughly what that takes on one GPU


class Method(Protocol):
    """A frozen dataclass of settings, whose fields are plain JSON values. See nvs.models.registry."""

    name: ClassVar[str]
    purpose: ClassVar[str]  # a line for `nvs methods`
    traits: ClassVar[Traits]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def for_surfaces(self) -> "Method":
        """The same, with all that it has to make the geometry right, at some cost in time and in picture quality."""
        ...

    def default_seconds(self, data: TrainingSet) -> float:
        """The budget for this capture and device when the user gives none."""
        ...

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> Trainer:
        """Begin afresh, or from the tensors of a finished model. Kernels are compiled here, outside the budget."""
        ...

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> Trainer: ...

    def load(self, tensors: dict[str, Tensor]) -> Model:
        """The reverse of `Model.tensors`."""
        ...


@runtime_checkable
class Capped(Protocol):
    """A method that grows splats up to a cap."""

    def capped_at(self, splats: int) -> Method: ...


@runtime_checkable
class Shrinkable(Protocol):
    """A method whose defaults are a paper's sizes, which take a GPU up to days."""

    def small(self) -> Method: ...
