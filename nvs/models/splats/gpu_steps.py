"""On a GPU, the host queues a splat step and goes on without waiting for any of its results.

Binning would have to wait for a view's number of pairs, so its buffers are sized from the counts of earlier steps. The
launches of a step are then the same each time, so it can be replayed as a CUDA graph.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nvs.kernels.device_values import backed_by, pinned
from nvs.kernels.graphs import StepGraphs
from nvs.kernels.ops.rasterize import bin_splats
from nvs.kernels.splat_layout import BLOCK, OPACITY_LOGIT, QUATERNION, AdamUpdate, BinLimits, Intrinsics, Projected, Rgb
from nvs.models.method import ExposureModel, StepLoss
from nvs.models.optimizer import grad_of
from nvs.models.splats.depth_prior import DepthTargets
from nvs.project.photos import PhotoCache

# The buffers have this much room for the largest view, and they grow when it comes within the second factor of that.
_ROOM, _MIN_ROOM = 1.3, 1.1
# A smaller view takes one of these shares of the room, if that leaves it the margin. Each share needs its own graphs.
_SHARES, _SHARE_MARGIN = (0.25, 0.5), 1.5
_LARGEST_VIEWS = 4  # They are counted anew when the splats have changed, along with a sample of the others.


class CameraParams(NamedTuple):
    """These are the corrections of all photos, as in a `Step`. A replayed step picks its own on the device."""

    poses: Tensor | None
    motions: Tensor | None
    exposure: ExposureModel | None

    def tensors(self) -> list[Tensor]:
        exposure = () if self.exposure is None else self.exposure.tensors()
        return [each for each in (self.poses, self.motions, *exposure) if each is not None]


@dataclass(frozen=True)
class StepInputs:
    """This is all that the losses of a step read, and that can change between densification rounds."""

    table: Tensor
    view: Tensor  # int64 [1]
    pose: Tensor  # [4, 4]: the photo's own
    cameras: CameraParams
    intrinsics: Intrinsics
    degree: int
    update: AdamUpdate
    dropout: Tensor | None  # [splats]: factors on the opacities
    background: Rgb
    pixels: Tensor  # uint8 [3 or 4, H, W]
    mask: Tensor | None  # bool [H, W]
    shadows: Tensor | None  # the cells where the photo may be in shadow; see nvs.models.splats.transient_masks
    squared_radii: Tensor | None  # [H, W]; given with the exposure
    depth_targets: DepthTargets | None  # given in the steps that have geometry losses

    def corrected_camera(self) -> tuple[Tensor, Tensor | None]:
        """Return the photo's pose [4, 4] and its motion [MOTION_SIZE]."""
        pose, motion = (None if each is None else each.index_select(0, self.view)[0] for each in self.cameras[:2])
        return self.pose if pose is None else pose, motion

    def tensors(self) -> dict[str, Tensor]:
        """Return those that are another tensor in each step, by the names of their fields here or in the targets."""
        fields = vars(self) | {"table": None} | (self.depth_targets._asdict() if self.depth_targets else {})
        return {name: each for name, each in fields.items() if isinstance(each, Tensor)}

    def numbers(self) -> list[tuple[float, ...]]:
        """Return the groups of floats that vary. A replayed step must read these from the device."""
        return [self.intrinsics, self.background, self.update.lrs, (self.update.area_weight,)]

    def on_device(self, numbers: Tensor, tensors: dict[str, Any]) -> Self:
        """Return a copy with these `tensors`, whose kernels read its `numbers` from that flat tensor."""
        lens, background, lrs, weight = numbers.split([len(group) for group in self.numbers()])
        update = self.update
        return replace(
            self,
            depth_targets=self.depth_targets and DepthTargets._make(map(tensors.get, DepthTargets._fields)),
            intrinsics=backed_by(self.intrinsics, lens),
            background=backed_by(self.background, background),
            update=replace(update, lrs=backed_by(update.lrs, lrs), area_weight=backed_by(update.area_weight, weight)),
            **{name: each for name, each in tensors.items() if name in vars(self)},
        )


LossFunction = Callable[[StepInputs, BinLimits], StepLoss]


class ViewCounts:
    """This keeps each view's last number of splats in view and of pairs, and sets the limits of binning by them.

    The GPU copies the counts to pinned memory when it gets that far. Until then the host reads the earlier ones.
    """

    def __init__(self, views: int, device: torch.device) -> None:
        self._counts = torch.zeros(views, 2, dtype=torch.int64, device="cpu", pin_memory=True)
        self._needed = torch.zeros(2, dtype=torch.int64, device=device)
        self._room = np.ones(2, np.int64)

    def count_anew(self, sample: Sequence[int], project: Callable[[int], Projected]) -> None:
        """Forget all counts, and take those of the `sample` of views and of the largest. This waits for the GPU."""
        largest = self._counts[:, 1].argsort()[-_LARGEST_VIEWS:].tolist()
        views, counts = sorted({*sample, *largest}), []
        for view in views:
            counts.append(torch.empty_like(self._needed))
            bin_splats(project(view), BinLimits(0, 0, counts[-1]))
        found = torch.stack(counts).cpu()  # After this wait, no copy of an earlier count is still to come.
        self._counts.zero_()[views] = found
        self._room[:] = 0

    def make_room(self) -> bool:
        """Enlarge the limits if a view has come near them, and return whether that was so."""
        most = self._counts.numpy().max(0)
        if (most * _MIN_ROOM < self._room).all():
            return False
        self._room = np.maximum(self._room, (most * _ROOM).astype(np.int64) + BLOCK)
        return True

    def limits(self, view: int, splats: int) -> BinLimits:
        own = self._counts.numpy()[view] * _SHARE_MARGIN
        share = next((share for share in _SHARES if own.all() and (own <= self._room * share).all()), 1)
        in_view, pairs = (int(room * share) for room in self._room)
        return BinLimits(min(in_view, splats), pairs, self._needed)

    def record(self, view: int) -> None:
        self._counts[view].copy_(self._needed, non_blocking=True)


class GpuSteps:
    def __init__(self, photos: PhotoCache) -> None:
        self.graphs = StepGraphs(photos.device)
        self._counts = ViewCounts(len(photos), photos.device)
        self._sample = photos.sample[::3]
        self._stage: Hashable = None
        self._terms: dict[Hashable, list[str]] = {}  # the names of the loss terms in each kind of replayed step

    def prepare(self, stage: Hashable, project: Callable[[int], Projected]) -> None:
        """`stage` changes when the splats are replaced or the images change size. `project` takes a view's index."""
        if stage != self._stage:
            self._counts.count_anew(self._sample, project)
            self._stage = stage
        if self._counts.make_room():
            self.graphs.clear()

    def loss(self, view: int, inputs: StepInputs, compute: LossFunction, stats: Tensor, replayable: bool) -> StepLoss:
        """Queue a step, in which `compute` gives the loss, with Adam fused into its backward pass.

        A `replayable` step reads nothing that varies but its `inputs`, and changes only the table, its moments, the
        densification `stats` and the cameras' gradients. It is taken whole, with its backward pass.
        """
        limits = self._counts.limits(view, len(inputs.table) * BLOCK)
        within_limits = partial(_loss_within_limits, compute, limits)
        if not (replayable and self.graphs.enabled):
            loss = within_limits(inputs)
        else:
            loss = self._replayable_step(inputs, within_limits, (limits.splats, limits.pairs), stats)
        self._counts.record(view)
        return loss

    def _replayable_step(
        self, inputs: StepInputs, compute: Callable[[StepInputs], StepLoss], sizes: Hashable, stats: Tensor
    ) -> StepLoss:
        tensors, cameras = inputs.tensors(), inputs.cameras.tensors()
        parts = None if inputs.cameras.exposure is None else inputs.cameras.exposure.parts_in_use()
        kind = inputs.degree, inputs.depth_targets is None, parts, *tensors, *map(Tensor.data_ptr, cameras)

        def step(numbers: Tensor, *given: Tensor) -> Tensor:
            # The table is a new leaf, so that no node of autograd's belongs to a stream that is not being captured.
            own = dict(zip(tensors, given, strict=True), table=inputs.table.detach().requires_grad_())
            with torch.autograd.set_multithreading_enabled(False):
                loss = compute(inputs.on_device(numbers, own)).backward()
            self._terms[kind] = list(loss.terms)
            return torch.stack([loss.total, loss.squared_error, *loss.terms.values()])

        given = pinned(list(chain(*inputs.numbers())), inputs.table.device), *tensors.values()
        # A round splat's rotation has only rounding error for a gradient, and Adam follows that at full speed.
        shapes, rotations, colors = inputs.table.detach().tensor_split([QUATERNION, OPACITY_LOGIT], 1)
        grads = [grad_of(each) for each in cameras if each.requires_grad]
        state = shapes, colors, inputs.update.exp_avg, inputs.update.exp_avg_sq, stats, *grads
        total, squared_error, *terms = self.graphs.run((sizes, kind), step, given, state, noisy=[rotations]).unbind()
        return StepLoss(total, squared_error, terms=dict(zip(self._terms[kind], terms, strict=True)))


def _loss_within_limits(compute: LossFunction, limits: BinLimits, inputs: StepInputs) -> StepLoss:
    """A view that overflows the limits draws no splats, so its step changes nothing, and is marked as such."""
    loss = compute(inputs, limits)
    overflowed = (limits.needed[0] > limits.splats) | (limits.needed[1] > limits.pairs)
    return replace(loss, squared_error=loss.squared_error.masked_fill(overflowed, -1))
