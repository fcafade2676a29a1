"""What the training loop knows of a method."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from nvs.models.interface import Model
from nvs.project.photos import Photos


@dataclass(frozen=True)
class TrainingSet:
    photos: Photos  # the training views alone
    points: np.ndarray  # [N, 3] sparse points; N may be 0
    point_colours: np.ndarray  # [N, 3] uint8
    has_alpha: bool

    @property
    def device(self) -> torch.device:
        return self.photos.device

    @cached_property
    def solid_pixels(self) -> float:
        """About how many pixels of the photos are neither empty nor ignored: a measure of the capture's size."""
        shares = []
        for index in self.photos.sample[::3]:
            photo = self.photos.get(index)
            solid = (
                photo.pixels[3] > 0 if len(photo.pixels) == 4 else torch.ones_like(photo.pixels[0], dtype=torch.bool)
            )
            shares.append(int((solid if photo.mask is None else solid & photo.mask).sum()) / solid.numel())
        pixels = sum(view.camera.width * view.camera.height for view in self.photos.views)
        return pixels * max(sum(shares) / len(shares), 0.01)


class Appearance(Protocol):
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
    appearance: Appearance | None = None

    @property
    def expected_total(self) -> float:
        """The number of steps in the whole run, if it goes on at its pace so far."""
        return self.number / self.fraction if self.fraction else 1.0


@dataclass(frozen=True)
class StepLoss:
    total: Tensor  # what to minimise
    squared_error: Tensor  # of colour, for the display


class Learner(Protocol):
    """A model in training. For each step the loop calls `loss`, runs its backward pass, and calls `advance`."""

    @property
    def model(self) -> Model: ...

    def loss(self, step: Step) -> StepLoss: ...

    def advance(self, step: Step) -> None:
        """Apply the gradients, and react to progress."""
        ...

    def summary(self) -> dict[str, int]:
        """Counts worth showing and logging, such as the number of splats."""
        ...

    def state(self) -> dict[str, Tensor]:
        """All that `Method.resume` needs to go on exactly as this would have."""
        ...


class Method(Protocol):
    """A frozen dataclass of settings, whose fields are plain JSON values. See nvs.models.methods."""

    name: ClassVar[str]
    __dataclass_fields__: ClassVar[dict[str, Any]]

    def for_surfaces(self) -> "Method":
        """The same, with all that it has to make the geometry right, at some cost in time and in picture quality."""
        ...

    def default_seconds(self, data: TrainingSet) -> float:
        """The budget for this capture and device when the user gives none."""
        ...

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> Learner:
        """Begin afresh, or from the tensors of a finished model. Kernels are compiled here, outside the budget."""
        ...

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> Learner: ...

    def load(self, tensors: dict[str, Tensor]) -> Model:
        """The reverse of `Model.tensors`."""
        ...
