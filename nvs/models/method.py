"""`Method` and `Trainer` are all that the training loop knows of a method. The other classes pass between them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from statistics import fmean
from typing import ClassVar, NamedTuple, NoReturn, Protocol, Self, runtime_checkable

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.distributed import SINGLE_PROCESS, Communicator
from nvs.errors import NvsError
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import evenly_spaced, median_view_count
from nvs.models.base import Model
from nvs.models.settings import Settings
from nvs.project.photos import PhotoCache
from nvs.project.views import View

_MAX_USEFUL_VIEWS = 100  # more photos of one place show no more detail there
_SAMPLED_POINTS = 200
_SIGNIFICANT = 8  # grey levels of 255, which the noise of a sensor or of JPEG seldom reaches
_FEW_PHOTOS, _MIN_VISITS = 200, 8  # beyond so many photos, only those count that a run has time to visit so often


class Mesher(Protocol):
    """Meshing lies above the models, so a method that needs a mesh is handed this.

    A mesh is float64 vertices [V, 3] in the project frame, and int32 faces [F, 3].
    """

    def exported(self, views: Sequence[View]) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the project's newest export of the whole scene that no photo but these `views` has reached."""

    def reconstructed(self, model: Model, views: Sequence[View], points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Mesh the `views` by stereo, starting from the model's depth and the sparse `points` [N, 3]."""


@dataclass(frozen=True)
class TrainingSet:
    photos: PhotoCache  # the training views alone
    points: np.ndarray  # [N, 3] sparse points; N may be 0
    point_colors: np.ndarray  # [N, 3] uint8
    has_alpha: bool
    has_poses: bool = True  # if not, all cameras stand in one place, and face a scene about one unit away
    mesher: Mesher | None = None

    @property
    def device(self) -> torch.device:
        return self.photos.device

    def useful_pixels(self, steps: float = math.inf) -> float:
        """Return the capture's size in pixels, for a run of so many `steps`.

        Transparent and masked pixels do not count, nor do photos that repeat others or that the run seldom visits.
        """
        return self._opaque_pixels * self._useful_photos(steps)

    def useful_detail(self, min_per_pixel: float, steps: float = math.inf) -> float:
        """Return the same in significant Laplacian coefficients, which plain walls and blur have few of."""
        detail = max(self._detail, min_per_pixel * self._opaque_pixels)
        return detail * self._useful_photos(steps)

    @cached_property
    def opaque_share(self) -> float:
        """The share of a photo's pixels that are neither transparent nor masked."""
        return max(fmean(int(opaque.sum()) / opaque.numel() for _, opaque in self._few_photos()), 0.01)

    def _useful_photos(self, steps: float) -> float:
        return min(self._distinct_photos, max(_FEW_PHOTOS, steps / _MIN_VISITS))

    @cached_property
    def _opaque_pixels(self) -> float:
        return fmean(view.camera.width * view.camera.height for view in self.photos.views) * self.opaque_share

    @cached_property
    def _detail(self) -> float:
        """The mean count of significant coefficients in a photo."""
        return fmean(significant_coefficients((color * opaque).cpu().numpy()) for color, opaque in self._few_photos())

    def _few_photos(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield their colors [3, H, W], and which pixels [H, W] count."""
        for photo in self.photos.iterate(self.photos.sample[::3]):
            pixels = photo.pixels
            opaque = pixels[3] > 0 if len(pixels) == 4 else torch.ones_like(pixels[0], dtype=torch.bool)
            yield pixels[:3], opaque if photo.mask is None else opaque & photo.mask

    @cached_property
    def _distinct_photos(self) -> float:
        cameras = [view.camera for view in self.photos.views]
        views_per_point: float = len(cameras)  # without points, every photo is taken to show the same place
        if len(cameras) > _MAX_USEFUL_VIEWS and len(self.points):
            depth = float(np.median(typical_depths([cameras[index] for index in self.photos.sample], self.points)))
            points = self.points[evenly_spaced(len(self.points), _SAMPLED_POINTS)]
            views_per_point = median_view_count(cameras, points, depth)
        return len(cameras) * _MAX_USEFUL_VIEWS / max(views_per_point, _MAX_USEFUL_VIEWS)


def significant_coefficients(channels: np.ndarray) -> int:
    """Count the large coefficients in the Laplacian pyramid (Burt and Adelson 1983) of an image, uint8 [3, H, W].

    That is about how many blobs, of all sizes, it takes to draw the image.
    """
    level, count = channels.sum(0, np.float32) / 3, 0
    while min(level.shape) > 8:
        coarser = cv2.pyrDown(level)
        laplacian = level - cv2.pyrUp(coarser, dstsize=level.shape[::-1])
        count += int(np.count_nonzero(np.abs(laplacian) > _SIGNIFICANT))
        level = coarser
    return count


class PhotoParams(NamedTuple):
    """The camera's processing of one photo, as differentiable tensors. See nvs.models.exposure."""

    coeffs: Tensor  # what the kernel `apply_exposure` takes
    local_gains: Tensor | None
    light: Tensor | None  # in the camera's axes


class ExposureModel(Protocol):
    """Each training photo's exposure, white balance and vignetting, as differentiable tensors."""

    tensor: Tensor  # the log gains [3, views], and then the two coefficients of the vignetting

    def gains(self, views: Tensor, squared_radii: Tensor) -> Tensor:
        """Return the factors [3, ...] on the scene's color, for pixels of the training views `views` [...].

        `squared_radii` [...] are as in nvs.models.exposure. The two arguments broadcast.
        """

    def photo_params(self, view: Tensor) -> PhotoParams:
        """Return the same for the whole photo `view` [1], with the further processing that only splats fit."""

    def tensors(self) -> list[Tensor]:
        """Return all that `photo_params` reads. They are changed only in place, so a CUDA graph may read them."""

    def parts_in_use(self) -> tuple[str, ...]:
        """Name the parts of the processing that are switched on."""


@dataclass(frozen=True)
class Step:
    number: int  # from 0
    fraction: float  # of the budget, spent before this step; every schedule runs on this
    view: int  # the photo whose turn it is
    rng: np.random.Generator  # follows from the seed and the number alone, so that resuming changes nothing
    poses: Tensor | None = None  # float32 [views, 4, 4], differentiable: to use in place of the photos' own
    exposure: ExposureModel | None = None  # given by --appearance
    is_timed: bool = False  # whether the budget is a time, so that slower steps mean fewer of them
    motions: Tensor | None = None  # float32 [views, MOTION_SIZE], differentiable; see nvs.geometry.shutter

    @property
    def expected_steps(self) -> float:
        """The number of steps in the whole run, if it goes on at its speed so far."""
        return self.number / self.fraction if self.fraction else 1.0


@dataclass(frozen=True)
class Batch:
    """Consecutive steps, usually one, that all start from the same model. The ranks share them round-robin."""

    steps: Sequence[Step]
    comm: Communicator = SINGLE_PROCESS
    upcoming: Sequence[tuple[int, int]] = ()  # the number and view of steps that this rank takes soon, to prefetch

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
    total: Tensor  # what to minimize; it requires no gradient if the trainer has run the backward pass itself
    squared_error: Tensor  # of color, for the PSNR on display; negative if the step overflowed a buffer and did nothing
    # A step that draws rays from many photos gives their views [R] and squared errors [R], which are 0 where masked.
    rays: tuple[Tensor, Tensor] | None = None
    terms: Mapping[str, Tensor] = field(default_factory=dict)  # the total's detached parts, for the log

    @classmethod
    def from_terms(
        cls, terms: Mapping[str, Tensor | float], squared_error: Tensor, rays: tuple[Tensor, Tensor] | None = None
    ) -> Self:
        """Sum the weighted loss `terms` in their order. A plain number stands for a term that is switched off."""
        tensors = {name: term for name, term in terms.items() if isinstance(term, Tensor)}
        detached = {name: term.detach() for name, term in tensors.items()}
        return cls(reduce(torch.add, tensors.values()), squared_error, rays, detached)

    def backward(self) -> Self:
        """Run the backward pass, unless that has been done, and return the loss without autograd's graph."""
        if not self.total.requires_grad:
            return self
        # The factor is 1, or NaN if the loss is not finite. Optimizers drop NaN gradients, so the step is skipped
        # without a wait. Passing it to `backward` would make torch import sympy, which takes a third of a second.
        (self.total * torch.rsub(self.total.detach(), 1, alpha=0)).backward()
        return replace(self, total=self.total.detach())  # the graph holds a step's largest tensors


class Trainer(Protocol):
    """A trainer holds a model and its optimizer's state. Between batches, all ranks have the same state.

    For each batch the loop calls `prepare`, then `loss` and its backward pass for each of this rank's steps, and then
    `apply_gradients`. Only that and `recover_from_oom` may communicate with other ranks.
    """

    @property
    def model(self) -> Model: ...

    def prepare(self, batch: Batch) -> None: ...

    def loss(self, step: Step) -> StepLoss: ...

    def apply_gradients(self, batch: Batch) -> None:
        """Apply the gradients of all ranks, and then densify or upsample if that is due."""

    def recover_from_oom(self, comm: Communicator) -> str:
        """Drop the batch in which memory ran out, need less from now on, and return a sentence that says how.

        It raises MemoryError if nothing is left to give up.
        """

    def summary(self) -> dict[str, int]:
        """Return the counts to show and log, such as the number of splats."""

    def state(self) -> dict[str, Tensor]:
        """Return all that `Method.resume` needs to go on exactly as this trainer would have."""


@runtime_checkable
class FindsTransients(Protocol):
    """A trainer with this method has its masks stored with the run, so that meshing ignores the same pixels."""

    def transient_masks(self) -> dict[str, np.ndarray]:
        """Return `View.transients` by name, for the views that show any."""


@dataclass(frozen=True)
class NoOpTrainer:
    """This is the trainer of a method that takes no steps."""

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
    """These are the facts that `train` must know of a method before it starts."""

    takes_steps: bool = True  # if not, `start` makes the finished model, and nothing is optimized
    finds_poses: bool = False  # it optimizes them by default, and can start without any
    has_own_appearance: bool = False  # so exposure is not optimized by default
    fits_processing: bool = False  # its steps apply `ExposureModel.photo_params`, and so fit more than gains
    one_photo_per_step: bool = False  # so a GPU need not wait for the updates of the photos' corrections
    has_geometry: bool = True  # if not, its models give no depth, and so no points or mesh
    is_pretrained: bool = False  # it starts from a file of weights, takes the photos as they are, and needs no steps
    shipped_weights: Path | None = None  # these are used when `nvs train` is given no --weights
    min_sources: int = 1  # the fewest photos that a pretrained network renders a view from
    kernels: str = "fields"  # the group of GPU kernels that it runs on: see nvs.kernels.devices
    paper_steps: int = 30_000  # for a method with a `small` size, the length of its paper's schedule
    paper_hours: float = 1.0  # and roughly what that takes on one GPU


class Method(Settings):
    """A subclass is a frozen dataclass of settings that makes trainers and loads models. See nvs.models.registry."""

    name: ClassVar[str]
    purpose: ClassVar[str]  # a line for `nvs methods`
    traits: ClassVar[Traits] = Traits()

    def small(self) -> Self | None:
        """Return a size that trains in minutes, if the defaults are a paper's. None means that there is one size."""
        return None

    def default_seconds(self, data: TrainingSet) -> float:
        """Return the budget for this capture and device when the user gives none."""
        raise NotImplementedError

    def default_gpu_steps(self, data: TrainingSet) -> int | None:
        """Return the budget that a GPU gets in place of `default_seconds`, if the method has one.

        Cards differ tenfold in speed. With a number of steps all reach the same quality, each in its own time.
        """
        return None

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> Trainer:
        """Begin afresh, or from the tensors of a finished model. Kernels are compiled here, outside the budget."""
        raise NotImplementedError

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> Trainer:
        raise NotImplementedError

    def load(self, tensors: dict[str, Tensor]) -> Model:
        """Return the model whose `tensors` these are."""
        raise NotImplementedError


def default_budget_seconds(data: TrainingSet, wanted: float) -> float:
    """Two cores get the `wanted` seconds, within 1 to 10 minutes.

    A faster device gets less time but more work done, so that its model is better as well as sooner.
    """
    on_two_cores = min(max(wanted, 60), 600)
    share = 0.25 if data.device.type == "cuda" else min(max(math.sqrt(2 / torch.get_num_threads()), 0.5), 1)
    return round(on_two_cores * share, -1)
