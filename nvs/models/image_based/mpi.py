"""The method `mpi` fits a few multiplane images (Zhou et al. 2018) to the photos by gradient descent.

As in local light field fusion (Mildenhall et al. 2019), each MPI serves the views near it, but no network predicts it.
A step fits one MPI to a band of rows of one photo. The model is in multiplane_image.py.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs import progress
from nvs.distributed import Communicator
from nvs.geometry.camera import Camera
from nvs.geometry.paths import farthest_point_sample
from nvs.geometry.poses import nearest_rotation, rigid
from nvs.geometry.view_selection import pose_embedding
from nvs.kernels.field_layout import even_starts
from nvs.kernels.ops.compositing import distortion_loss
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.models.base import Model
from nvs.models.exposure import apply_gains, squared_radii
from nvs.models.image_based.multiplane_image import MultiplaneModel
from nvs.models.image_based.rig import SceneExtent
from nvs.models.method import Batch, Method, Step, StepLoss, TrainingSet, default_budget_seconds
from nvs.models.oom import halve_rays, try_to_grow
from nvs.models.optimizer import Optimizer, ParamGroup
from nvs.models.rays import generate_rays, image_plane_coords
from nvs.models.settings import Renames, setting

_GPU_RAYS_FACTOR = 8
_GPU_TEXELS_FACTOR = 3  # A checkpoint takes 56 bytes for each texel.
_FINAL_LR_SCALE = 0.05
_MIN_RAYS = 1024  # This limits how far a lack of memory lowers the rays.
_MIN_PHOTOS_PER_MPI = 4
_FOV_MARGIN = 1.35  # An MPI is this many times as wide as a photo.
_NUM_UPSAMPLINGS = 3


@dataclass(frozen=True)
class Mpi(Method):
    name: ClassVar[str] = "mpi"
    purpose: ClassVar[str] = "multiplane images; for photos that face one way (Zhou et al. 2018)"
    renamed_tensors: ClassVar[Renames] = {"nearness": "inv_depth"}
    renamed_settings: ClassVar[Renames] = {
        "planes": "num_planes",
        "texels": "max_texels",
        "most_stacks": "max_mpis",
        "reach": "cluster_radius",
        "taught": "mpis_per_photo",
        "rays": "rays_per_batch",
        "rate": "lr",
        "doublings": "upsample_milestones",
        "distortion": "distortion_weight",
        "roughness": "smoothness_weight",
    }

    num_planes: int = setting(32, "[2, 256]", "The RGBA planes of an MPI, evenly spaced in inverse depth.", fixed=True)
    max_texels: int = setting(
        12_000_000, "[1000, 1e8]", "The most texels of all planes together. A GPU gets 3 times as many.", fixed=True
    )
    max_mpis: int = setting(12, "[1, 64]", "The most MPIs. There is at most one for every 4 photos.", fixed=True)
    cluster_radius: float = setting(
        0.15, "(0, 4]", "MPIs are added until each photo is this near to one, in about radians.", fixed=True
    )
    mpis_per_photo: int = setting(3, "[1, 64]", "How many of the nearest MPIs a photo supervises.")
    rays_per_batch: int = setting(
        16_384, "[1, 262144]", "Rays in a step, rounded to whole rows of a photo. A GPU takes 8 times as many."
    )
    lr: float = setting(0.4, "[0, 10]", "The initial learning rate. It decays exponentially, to a twentieth.")
    upsample_milestones: tuple[float, float, float] = setting(
        (0.05, 0.15, 0.4), "[0, 1]", "The three fractions of the budget at which the planes double in size."
    )
    distortion_weight: float = setting(0.002, "[0, 10]", "The weight of the distortion loss (Barron et al. 2022).")
    smoothness_weight: float = setting(0.004, "[0, 10]", "The weight of the squared differences of adjacent logits.")

    def ignored_settings(self, model: Model) -> dict[str, str]:
        assert isinstance(model, MultiplaneModel)
        ignored = {}
        if len(model.rig.cameras) == 1:
            ignored["mpis_per_photo"] = "this model has only one MPI"
        if model.logits.shape[2:4] == _plane_size(model.rig.cameras[0], _NUM_UPSAMPLINGS):
            ignored["upsample_milestones"] = "the planes already have their full size"
        return ignored

    def default_seconds(self, data: TrainingSet) -> float:
        return default_budget_seconds(data, 0.05 * math.sqrt(data.useful_pixels()))

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> "MpiTrainer":
        run_field_kernels(data.device)
        return MpiTrainer(self, data, self._initial_model(data, seed) if parent is None else self.load(parent))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> "MpiTrainer":
        trainer = self.start(data, 0, state)
        trainer.optimizer.moments["table"] = state["moments"]
        return trainer

    def load(self, tensors: dict[str, Tensor]) -> MultiplaneModel:
        return MultiplaneModel.from_tensors(tensors)

    def _initial_model(self, data: TrainingSet, seed: int) -> MultiplaneModel:
        """The planes start gray, with alphas that give each of them an equal compositing weight."""
        extent, num_planes = SceneExtent.estimate(data, seed), self.num_planes
        photos = extent.rig.cameras
        poses = self._cluster_poses(np.array([each.pose for each in photos]), extent.rig.typical_depth)
        focal = float(np.median([each.fx for each in photos]))
        spans = np.median([(each.width / each.fx, each.height / each.fy) for each in photos], 0)
        width, height = (_FOV_MARGIN * focal * spans).tolist()
        texels = self.max_texels * (1 if data.device.type == "cpu" else _GPU_TEXELS_FACTOR) / (num_planes * len(poses))
        full = Camera(round(width), round(height), focal, focal, round(width) / 2, round(height) / 2, poses[0])
        cameras = [full.scaled(min(1, (texels / (width * height)) ** 0.5)).at(pose) for pose in poses]
        inv_depth = np.array([np.linspace(*extent.inv_depth_range(camera)[::-1], num_planes) for camera in cameras])
        logits = torch.zeros(len(cameras), num_planes, *_plane_size(cameras[0], 0), 4, device=data.device)
        logits[..., 3] = torch.logit(1 / torch.arange(num_planes, 0, -1, device=data.device), 0.01)[:, None, None]
        return MultiplaneModel(replace(extent.rig, cameras=cameras), logits.new_tensor(inv_depth), logits)

    def _cluster_poses(self, poses: np.ndarray, depth: float) -> np.ndarray:
        """Group `poses` [N, 4, 4] by k-means, with the least k that meets the radius. Return the means [k, 4, 4]."""
        embedded = pose_embedding(poses, depth)
        for count in range(1, max(1, min(self.max_mpis, len(poses) // _MIN_PHOTOS_PER_MPI)) + 1):
            means = embedded[farthest_point_sample(poses, depth, count)]
            for _ in range(10):
                distances = np.linalg.norm(embedded[:, None] - means, axis=2)
                groups = [distances.argmin(1) == group for group in np.unique(distances.argmin(1))]
                means = np.array([embedded[group].mean(0) for group in groups])
            if distances.min(1).max() < self.cluster_radius:
                break
        if distances.min(1).max() > 3 * self.cluster_radius:
            progress.note("These photos look in many directions, and mpi suits those that face one way. Try splat.")
        return np.array(
            [rigid(nearest_rotation(poses[group, :3, :3].mean(0)), poses[group, :3, 3].mean(0)) for group in groups]
        )


class MpiTrainer:
    def __init__(self, config: Mpi, data: TrainingSet, model: MultiplaneModel) -> None:
        self.config, self.data, self.model = config, data, model
        self.optimizer = Optimizer(model, [ParamGroup(["table"], config.lr, sparse=True)])
        self._num_rays = config.rays_per_batch * (1 if data.device.type == "cpu" else _GPU_RAYS_FACTOR)
        self._may_upsample = True
        self._focal = float(np.median([view.camera.fx for view in data.photos.views]))

    def state(self) -> dict[str, Tensor]:
        return self.model.tensors(torch.float32) | {"moments": self.optimizer.moments["table"]}

    def summary(self) -> dict[str, int]:
        return {"stacks": len(self.model.inv_depth), "texels": self.model.logits.numel() // 4}

    @property
    def _photo_scale(self) -> float:
        """At this scale, a photo's pixels are as large as the planes' texels."""
        full = self.model.rig.cameras[0]
        return min(1.0, full.fx * self.model.logits.shape[3] / full.width / self._focal)

    def prepare(self, batch: Batch) -> None:
        for _, view in batch.upcoming:
            self.data.photos.prefetch(view, self._photo_scale)

    def loss(self, step: Step) -> StepLoss:
        photo, rng, device = self.data.photos.get(step.view, self._photo_scale), step.rng, self.data.device
        camera = photo.camera
        mpis, blend_weights = zip(*self.model.rig.nearest(camera, self.config.mpis_per_photo), strict=True)
        chances = np.sqrt(blend_weights)
        mpi = int(rng.choice(mpis, p=chances / chances.sum()))
        bands = min(-(-camera.width * camera.height // self._num_rays), camera.height)
        band = int(rng.integers(bands))
        rows = slice(band * camera.height // bands, (band + 1) * camera.height // bands)

        pixels = torch.arange(rows.start * camera.width, rows.stop * camera.width, device=device)
        x, y = pixels % camera.width + 0.5, pixels // camera.width + 0.5
        pose = photo.pose if step.poses is None else step.poses[step.view]
        rays = generate_rays(pose[..., None], image_plane_coords(camera, x, y), torch.zeros_like(x))
        rendered = self.model.render_rays(mpi, rays)
        color, target = rendered.rgba[:3], photo.pixels[:, rows].flatten(1) / 255
        if step.exposure is not None:
            radii = squared_radii(camera, device)[rows].flatten()
            color = apply_gains(color, step.exposure.gains(torch.full((1,), step.view, device=device), radii))
        alpha = target[3] if len(target) == 4 else 1.0
        generator = torch.Generator(device).manual_seed(int(rng.integers(2**62)))
        background = torch.rand(color.shape, generator=generator, device=device)  # A random one supervises alpha.
        valid = rendered.coverage > 0.5
        if photo.mask is not None:
            valid &= photo.mask[rows].flatten()
        mse = ((color - target[:3] * alpha + (alpha - rendered.rgba[3]) * background).square() * valid).mean()
        # Unregularized planes would match each photo with a haze of its own. These terms favor thin, smooth surfaces.
        distortion = _distortion(rendered.weights)
        smoothness = _SmoothnessLoss.apply(rendered.logits.view(rows.stop - rows.start, camera.width, -1))
        terms = {
            "color": mse,
            "distortion": self.config.distortion_weight * distortion,
            "smoothness": self.config.smoothness_weight * smoothness,
        }
        return StepLoss.from_terms(terms, mse.detach() / valid.float().mean().clamp(min=1e-6))

    def apply_gradients(self, batch: Batch) -> None:
        fraction = batch.first.fraction
        self.optimizer.all_reduce_grads(batch.comm, len(batch.steps))
        self.optimizer.step(_FINAL_LR_SCALE**fraction)
        size = _plane_size(self.model.rig.cameras[0], sum(fraction >= each for each in self.config.upsample_milestones))
        if self._may_upsample and size > self.model.logits.shape[2:4]:
            self._upsample(size, batch.comm)

    def _upsample(self, size: tuple[int, int], comm: Communicator) -> None:
        logits = self.model.logits

        def grow() -> None:
            larger = functional.interpolate(logits.flatten(0, 1).permute(0, 3, 1, 2), size, mode="bilinear")
            self.model.set_logits(larger.permute(0, 2, 3, 1).unflatten(0, logits.shape[:2]))

        if not try_to_grow(grow, lambda: self.model.set_logits(logits), self.optimizer, comm):
            self._may_upsample = False
            progress.note(f"Memory ran out, so the planes stay {logits.shape[3]} texels wide.")

    def recover_from_oom(self, comm: Communicator) -> str:
        self._num_rays, sentence = halve_rays(self._num_rays, _MIN_RAYS, self.optimizer, self.data)
        return sentence


def _plane_size(full: Camera, upsamplings: int) -> tuple[int, int]:
    """Return the planes' height and width after so many upsamplings."""
    camera = full.scaled(0.5 ** (_NUM_UPSAMPLINGS - upsamplings))
    return camera.height, camera.width


def _distortion(weights: Tensor) -> Tensor:
    """Return the mean distortion loss (Barron et al. 2022) of compositing weights [R, P], by the planes' indices."""
    rays, planes = weights.shape
    midpoints = (torch.arange(planes, device=weights.device) / planes).repeat(rays)
    starts = even_starts(rays, planes, weights.device)
    return distortion_loss(weights.flatten(), midpoints, torch.zeros_like(midpoints), starts) / rays


class _SmoothnessLoss(torch.autograd.Function):
    """This is the mean squared difference between adjacent pixels of [H, W, C]. Autograd would store far more."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        laplacian = torch.zeros_like(values)
        for axis in (0, 1):
            differences, count = values.diff(dim=axis), values.shape[axis] - 1
            laplacian.narrow(axis, 1, count).add_(differences)
            laplacian.narrow(axis, 0, count).sub_(differences)
        ctx.save_for_backward(laplacian)
        return laplacian.flatten() @ values.flatten() / values.numel()

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor) -> Tensor:
        (laplacian,) = ctx.saved_tensors
        return laplacian.mul_(2 * d_mean / laplacian.numel())
