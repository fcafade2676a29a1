"""`SplatTrainer` fits 3D Gaussians to one photo a step, by L1 and SSIM. densifier.py adds and removes them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from nvs.distributed import Communicator
from nvs.kernels import splat_layout as layout
from nvs.kernels.device_values import upload
from nvs.kernels.formulas.depth_normal import blended_inv_depth
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.normal_consistency import normal_consistency_loss
from nvs.kernels.ops.projection import adam_step_splats, project_splats, zero_moments
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import (
    BLOCK,
    RECORD,
    AdamUpdate,
    BinLimits,
    Intrinsics,
    NormalConsistency,
    Projected,
)
from nvs.models.exposure import squared_radii
from nvs.models.method import Batch, Step, StepLoss, TrainingSet
from nvs.models.multiview_ncc import MultiviewNcc, sample_pixels
from nvs.models.splats.clearance import limit_scales
from nvs.models.splats.config import MIN_SPLATS, SplatConfig, max_splats_in_memory
from nvs.models.splats.densifier import Densifier
from nvs.models.splats.depth_prior import DepthPrior, DepthTargets, depth_losses
from nvs.models.splats.exposed import expose_image, shading_normals
from nvs.models.splats.gpu_steps import CameraParams, GpuSteps, StepInputs
from nvs.models.splats.grad_exchange import pack_grads, packed_densify_stats, packed_indices
from nvs.models.splats.model import SplatModel
from nvs.models.splats.pixel_grid import PixelGrid
from nvs.models.splats.transient_masks import TransientMasks, without_shadows
from nvs.project.photos import Photo

_LIMIT_SCALES_EVERY = 20  # steps
_NCC_PIXELS = 4096
_MOMENT_NAMES = "first_moments", "second_moments"  # in a checkpoint

_GeometryLosses = Callable[[StepInputs, Tensor], tuple[Tensor, dict[str, Tensor]]]


class SplatTrainer:
    def __init__(
        self,
        config: SplatConfig,
        data: TrainingSet,
        model: SplatModel,
        warm_start: bool = False,
        state: dict[str, Tensor] | None = None,
        prior: DepthPrior | None = None,
    ) -> None:
        self.config, self.data, self.model, self.prior = config, data, model, prior
        held = model.table.requires_grad_().nbytes + sum(state[name].nbytes for name in _MOMENT_NAMES if state)
        memory_cap = config.max_splats or max_splats_in_memory(data, held, config.sh_rest_moments)
        self.densifier = Densifier(config, data, model, prior, memory_cap)
        # These read photos, which a step must not wait for.
        self._opaque_share, self._detail = data.opaque_share, data.useful_detail(SplatConfig.min_detail)
        self._view_numbers = torch.arange(len(data.photos), device=data.device).split(1)
        self._is_new = state is None  # until its first batch
        self._grads: list[Tensor] | None = None  # packed, of this rank's steps; None if Adam is fused
        self.gpu_steps = GpuSteps(data.photos) if data.device.type == "cuda" else None
        self.transients = TransientMasks(data.photos, state or {}, warm_start)
        if state is None:
            self.densifier.start(warm_start)
            self._reset_moments()
        else:
            self.densifier.load(state)
            self.moments = [state[name] for name in _MOMENT_NAMES]

    def _reset_moments(self) -> None:
        table = self.model.table.requires_grad_()
        self.moments = [zero_moments(table, self.config.sh_rest_moments) for _ in _MOMENT_NAMES]

    @cached_property
    def _ncc(self) -> MultiviewNcc:
        return MultiviewNcc(self.data)

    def _coarse_to_fine(self, step: Step) -> float:
        """Return the fraction that schedules the resolution, the SH degree and the geometry losses."""
        return 1.0 if self.densifier.state.warm_start else step.fraction

    def _image_scale(self, step: Step) -> float:
        return self.config.image_scale(self._coarse_to_fine(step))

    def _sampling(self, step: Step) -> tuple[PixelGrid, Intrinsics]:
        """Return the pixels that a step trains on, and the camera that renders them. Every rank can work them out."""
        camera = self.data.photos.views[step.view].camera.scaled(self._image_scale(step))
        count, views = self.densifier.state.count, len(self.data.photos)
        stride = self.config.pixel_stride(camera, self._opaque_share, count, step, views)
        grid = PixelGrid.nth(stride, step.number // views + step.view)
        return grid, grid.intrinsics(self.model.intrinsics(camera))

    def _overfitting(self, step: Step) -> float:
        return self.config.overfitting(step.expected_steps, len(self.data.photos))

    def _dropout(self, step: Step) -> Tensor | None:
        """Drop splats at random and make the rest more opaque, as in DropGaussian (Park et al. 2025)."""
        if not (share := self.config.dropout * self._overfitting(step)):
            return None
        generator = torch.Generator(self.data.device).manual_seed(int(step.rng.integers(1 << 62)))
        draws = torch.rand(len(self.model.table) * BLOCK, generator=generator, device=self.data.device)
        return (draws >= share) / (1 - share)

    def _adam_update(self, step: Step, intrinsics: Intrinsics) -> AdamUpdate:
        lrs = self.config.learning_rates(step, self.densifier.state.count, len(self.data.photos))
        penalty = self.config.overdraw_penalty(step, len(self.data.photos), self._detail)
        area_weight = penalty / (intrinsics.width * intrinsics.height)
        return AdamUpdate(self.moments[0], self.moments[1], lrs, area_weight, self.config.adam_options())

    def state(self) -> dict[str, Tensor]:
        fixed = self.model.scene_tensors() | ({} if self.prior is None else self.prior.tensors())
        return fixed | {
            **self.transients.tensors(),
            **self.densifier.tensors(),
            "table": self.model.table.detach(),
            **dict(zip(_MOMENT_NAMES, self.moments, strict=True)),
        }

    def transient_masks(self) -> dict[str, np.ndarray]:
        return self.transients.by_name()

    def summary(self) -> dict[str, int]:
        return {"splats": self.densifier.state.count}

    def prepare(self, batch: Batch) -> None:
        if self._is_new:  # a run that is resumed from its model alone has had the densification rounds before this
            self.densifier.skip_to(batch.first)
            self._is_new = False
        self._grads = [] if len(batch.steps) > 1 or batch.comm.size > 1 else None
        if self.config.ncc_weight:
            self._ncc.prefetch(batch.upcoming, self._image_scale(batch.first))
        else:
            for _, view in batch.upcoming:
                self.data.photos.prefetch(view, self._image_scale(batch.first))

    def loss(self, step: Step) -> StepLoss:
        photo = self.data.photos.get(step.view, self._image_scale(step))
        grid, intrinsics = self._sampling(step)
        pixels, mask = grid.select_photo(photo)
        mask, shadows = self.transients.of(step.view, pixels, mask)
        geometry = self.config.geometry_loss(step, self._coarse_to_fine(step))
        inputs = StepInputs(
            table=self.model.table,
            view=self._view_numbers[step.view],
            pose=photo.pose,
            cameras=CameraParams(step.poses, step.motions, step.exposure),
            intrinsics=intrinsics,
            degree=self.config.sh_degree(self._coarse_to_fine(step)),
            update=self._adam_update(step, intrinsics),
            dropout=self._dropout(step),
            # Only true emptiness and solidity match every random background. A fixed one leaves walls half transparent.
            background=(step.rng.random(), step.rng.random(), step.rng.random()),
            pixels=pixels,
            mask=mask,
            shadows=shadows,
            squared_radii=None if step.exposure is None else grid.select(squared_radii(photo.camera, self.data.device)),
            depth_targets=geometry and self._depth_targets(step, intrinsics),
        )
        geometry_losses = geometry and partial(self._geometry_losses, step, photo, grid, geometry)
        compute = partial(self._loss, geometry_losses, self.config.raster_tolerance(step, len(self.data.photos)))
        if self.gpu_steps is None or self._grads is not None:
            return compute(inputs, None)
        stage = (
            self.densifier.state.rounds,
            self.densifier.state.count,
            self._image_scale(step),
            self.config.is_ending(step),
        )
        self.gpu_steps.prepare(stage, partial(self._project_view, step))
        replayable = not (geometry and self.config.ncc_weight)  # That loss reads other photos.
        return self.gpu_steps.loss(step.view, inputs, compute, self.densifier.stats, replayable)

    def _depth_targets(self, step: Step, lens: Intrinsics) -> DepthTargets:
        return DepthTargets() if self.prior is None else self.prior.targets(step, lens, self.config, self.model.sky)

    def _loss(
        self, geometry_losses: _GeometryLosses | None, tolerance: float, inputs: StepInputs, limits: BinLimits | None
    ) -> StepLoss:
        """A GPU replays this, so whatever varies must come through the `inputs`.

        The `tolerance` need not, because only the CPU's rasterizer makes use of it.
        """
        (projected, stats), background = self._project(inputs), inputs.background
        pixels, mask = inputs.pixels, inputs.mask
        projected, tiles = replace(projected, tolerance=tolerance), bin_splats(projected, limits)
        params = None if inputs.cameras.exposure is None else inputs.cameras.exposure.photo_params(inputs.view)
        is_lit = params is not None and params.light is not None
        image = rasterize(projected, tiles, background, geometry=bool(geometry_losses) or is_lit, densify_stats=stats)
        normals = shading_normals(image, self.model.sky) if is_lit else None
        image, terms = (image, {}) if geometry_losses is None else geometry_losses(inputs, image)
        if params is not None and inputs.squared_radii is not None:
            image = expose_image(image, normals, params, inputs.squared_radii, background)
        if inputs.shadows is not None and mask is not None:
            pixels = without_shadows(pixels, image, mask, inputs.shadows)
        photometric, squared_error = photometric_loss(image, pixels, mask, background, self.config.ssim_weight)
        if mask is not None:  # masked pixels must not count as perfect ones
            squared_error = squared_error * mask.numel() / mask.count_nonzero().clamp(min=1)
        return StepLoss.from_terms({"photometric": photometric} | terms, squared_error)

    def _geometry_losses(
        self, step: Step, photo: Photo, grid: PixelGrid, geometry: NormalConsistency, inputs: StepInputs, image: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the RGBA channels of an `image` with depth and normals, and the loss terms on those."""
        config, lens, terms = self.config, inputs.intrinsics, {}
        if config.ncc_weight:
            terms["multiview_ncc"] = config.ncc_weight * self._ncc_loss(step, photo, grid, image)
        if (targets := inputs.depth_targets) is not None:
            pose = inputs.corrected_camera()[0].detach()
            image, prior_terms = depth_losses(image, pose, lens, targets, config, self.model.sky)
            terms |= prior_terms
        image, terms["normal_consistency"] = normal_consistency_loss(image, lens, geometry)
        return image, terms

    def _project(self, inputs: StepInputs) -> tuple[Projected, Tensor | None]:
        """Project the splats, and return the densification statistics that the rasterizer is to add to.

        With a batch of one, Adam is fused into the backward pass. Otherwise the screen-space gradients are kept for the
        all-gather.
        """
        (pose, motion), lens = inputs.corrected_camera(), inputs.intrinsics
        project = partial(
            project_splats, inputs.table, pose, lens, inputs.degree, dropout=inputs.dropout, motion=motion
        )
        if (grads := self._grads) is None:
            return project(inputs.update), self.densifier.stats if self.densifier.has_rounds_left else None
        with torch.no_grad():
            projected, stats = project(), torch.zeros_like(self.densifier.stats)
        projected.records.requires_grad_().register_hook(lambda d_records: grads.append(pack_grads(d_records, stats)))
        return projected, stats

    def _project_view(self, step: Step, view: int) -> Projected:
        """Project the splats as that step would for another view."""
        pose = upload(self.data.photos.views[view].camera.pose.ravel().tolist(), self.data.device).view(4, 4)
        return project_splats(self.model.table.detach(), pose, self._sampling(replace(step, view=view))[1], 0)

    def _ncc_loss(self, step: Step, photo: Photo, grid: PixelGrid, image: Tensor) -> Tensor:
        x, y = sample_pixels(step, image, _NCC_PIXELS)
        values = image.flatten(1).index_select(1, y * image.shape[2] + x)
        x, y = grid.photo_pixels(x, y)
        alpha, normals = values[layout.ALPHA_CHANNEL], values[layout.NORMAL_CHANNEL : layout.NORMAL_CHANNEL + 3]
        depth_channels = alpha, values[layout.INV_DEPTH_CHANNEL], values[layout.MEDIAN_CHANNEL]
        inv_depth = blended_inv_depth(depth_channels, self.config.median_depth_ratio)
        return self._ncc.ncc_loss(step, self._image_scale(step), photo, x, y, inv_depth, normals, alpha.detach() > 0.5)

    def apply_gradients(self, batch: Batch) -> None:
        if self._grads is not None:
            grads = batch.comm.all_gather(self._grads, len(batch.steps), like=self.densifier.stats.new_empty(RECORD))
            local = {step.number for step in batch.local_steps}
            with batch.comm.sharing_oom():
                for step, packed in zip(batch.steps, grads, strict=True):
                    self._adam_step(step, packed, is_local=step.number in local)
        last = batch.steps[-1]
        if batch.number % _LIMIT_SCALES_EVERY == 0 and self.config.clearance and self._overfitting(last):
            positions = np.ravel([view.camera.position for view in self.data.photos.views]).tolist()
            limit_scales(self.model.table.detach(), upload(positions, self.data.device).view(-1, 3), self.model.near)
        if self.densifier.is_due(last):
            self._densify(last, batch.comm)

    @torch.no_grad()
    def _densify(self, step: Step, comm: Communicator) -> None:
        if self.config.mask_transients and self.transients.update_is_due(step, self.densifier.state.warm_start):
            self.transients.update(self.model, step, self._image_scale(step), comm)
        if self.gpu_steps is not None:
            self.gpu_steps.graphs.clear()  # for the sake of memory
        self.densifier.run_round(step, comm, self.moments)

    def _adam_step(self, step: Step, packed: Tensor, is_local: bool) -> None:
        """Each photo of a batch gets its own step of Adam, so that the same learning rates suit any batch size."""
        camera, table = self.data.photos.views[step.view].camera, self.model.table
        pose = table.new_tensor(camera.pose) if step.poses is None else step.poses[step.view]
        motion, indices = None if step.motions is None else step.motions[step.view], packed_indices(packed)
        intrinsics, degree = self._sampling(step)[1], self.config.sh_degree(self._coarse_to_fine(step))
        if not is_local:  # The camera gets its gradient from the rank that took the step.
            pose, motion = pose.detach(), None if motion is None else motion.detach()
        adam_step_splats(table, pose, intrinsics, degree, self._adam_update(step, intrinsics), indices, packed, motion)
        if self.densifier.has_rounds_left:
            self.densifier.stats.index_add_(0, indices, packed_densify_stats(packed))

    def recover_from_oom(self, comm: Communicator) -> str:
        """The moments go first: that leaves room to work in, and Adam has them back within a few steps."""
        if self.gpu_steps is not None and self.gpu_steps.graphs.disable():
            return "Going on without CUDA graphs."
        if self.densifier.state.count <= MIN_SPLATS:
            raise MemoryError
        self.data.photos.release()
        self._grads, self.moments = None, []
        self.densifier.lower_cap(comm)
        self._reset_moments()
        return f"Going on with at most {self.densifier.memory_cap:,} splats."
