"""A multiplane image, or MPI (Zhou et al. 2018), is a stack of RGBA planes that face a reference camera.

The model holds several, and blends those nearest to a view (Mildenhall et al. 2019). The planes hold logits, which are
interpolated before the sigmoid, so that an edge can be sharper than a texel. All texels are rows of one table, which
the hash grid's kernels read and train.
"""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.geometry.camera import Camera
from nvs.geometry.selection import EVERYTHING, Selection
from nvs.kernels.field_layout import even_starts, image_level
from nvs.kernels.ops.compositing import ray_sums, ray_weights
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.models.base import Model, Rendering, Viewpoint, selected
from nvs.models.image_based.rig import CameraRig
from nvs.models.rays import Rays, camera_rays, soft_median

_NUM_BLENDED_MPIS = 2
_FADE_MARGIN = 0.03  # Beyond its edge, an MPI fades out over this share of its side.
_RAYS_PER_CHUNK = {"cpu": 1 << 13, "cuda": 1 << 18}


@dataclass(frozen=True)
class PlaneSamples:
    """This is what R rays find in the P planes of one MPI."""

    rgba: Tensor  # [4, R], premultiplied
    coverage: Tensor  # [R]: 1 if a ray's weights lie within the MPI's frustum, fading to 0 outside it
    logits: Tensor  # [R, P, 4]
    weights: Tensor  # [R, P] of alpha compositing
    distances: Tensor  # [R, P] along the rays


class MultiplaneModel(nn.Module, Model):
    inv_depth: Tensor  # [M, P] for M MPIs of P planes, nearest first

    def __init__(self, rig: CameraRig, inv_depth: Tensor, logits: Tensor) -> None:
        """The rig has a camera for each MPI, all of one full size. `logits` [M, P, h, w, 4] may be smaller."""
        super().__init__()
        self.rig, self._selection = rig, EVERYTHING
        self.register_buffer("inv_depth", inv_depth)
        self.set_logits(logits)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "MultiplaneModel":
        rig = CameraRig.from_tensors(tensors)
        inv_depth, logits, count = tensors["inv_depth"].float(), tensors["logits"].float(), len(rig.cameras)
        if logits.ndim != 5 or logits.shape[:2] != inv_depth.shape or (len(logits), logits.shape[4]) != (count, 4):
            raise ValueError("the planes do not fit their cameras and depths")
        if not (logits.numel() and logits.isfinite().all() and inv_depth.isfinite().all() and (inv_depth > 0).all()):
            raise ValueError("the planes and their depths must be finite")
        return cls(rig, inv_depth, logits)

    @property
    def device(self) -> torch.device:
        return self.inv_depth.device

    @property
    def logits(self) -> Tensor:
        return self.table.detach()[: self._shape[:4].numel()].view(self._shape)

    def tensors(self, dtype: torch.dtype = torch.float16) -> dict[str, Tensor]:
        return self.rig.tensors() | {"inv_depth": self.inv_depth, "logits": self.logits.to(dtype)}

    def _restricted_to(self, selection: Selection) -> "MultiplaneModel":
        restricted = copy.copy(self)
        restricted._selection = selection
        return restricted

    def set_logits(self, logits: Tensor) -> None:
        mpis, planes, height, width, _ = logits.shape
        self.table = nn.Parameter(functional.pad(logits.reshape(-1, 4), (0, 0, 0, width + 1)))
        levels = [image_level(width, planes * height, mpi * planes * height * width) for mpi in range(mpis)]
        self._levels = torch.tensor([level for level, _ in levels], dtype=torch.int32, device=logits.device)
        self._shape, self._resolution = logits.shape, levels[0][1]
        self._first_rows = torch.arange(planes, device=logits.device) * float(height)
        matrices = [camera.resized(width, height).projection()[:, :3] for camera in self.rig.cameras]
        self._projections = torch.stack([logits.new_tensor(matrix) for matrix in matrices])
        self._positions = torch.stack([logits.new_tensor(camera.position) for camera in self.rig.cameras])

    def render_rays(self, mpi: int, rays: Rays) -> PlaneSamples:
        """The result is differentiable by the planes and by the rays, which are in the project frame."""
        (_, count, height, width, _), inv_depth = self._shape, self.inv_depth[mpi]
        origins = self._projections[mpi] @ (rays.origins - self._positions[mpi, :, None])
        directions = self._projections[mpi] @ rays.directions
        # Each plane's homography puts a ray at its point at infinity, plus a parallax times the inverse depth.
        ahead = directions[2].clamp(min=1e-3)
        at_infinity = directions[:2] / ahead
        parallax = origins[:2] - origins[2] * at_infinity
        x, y = torch.addcmul(at_infinity[..., None] - 0.5, parallax[..., None], inv_depth)
        inside = x.clamp(0, width - 1), y.clamp(0, height - 1)
        texels = torch.stack([inside[0], inside[1] + self._first_rows, torch.zeros_like(x)])
        points = texels.flatten(1) / self._resolution
        logits = hash_encode(self.table, self._levels[mpi, None], points, points[2], self.table.grad)
        values = logits.sigmoid()

        distances = ((1 / inv_depth - origins[2, :, None]) / ahead[:, None]).detach()
        starts = even_starts(len(rays), count, self.device)
        drawn = distances > 0
        if self._selection:
            drawn &= selected(self._selection, rays.origins[..., None] + rays.directions[..., None] * distances)
        weights = ray_weights(values[:, 3] * drawn.flatten(), starts)
        rgba = ray_sums(weights, values[:, :3], starts).T
        weights = weights.view_as(x)
        with torch.no_grad():
            beyond = torch.maximum((x - inside[0]).abs() / width, (y - inside[1]).abs() / height)
            outside = (weights * beyond).sum(1) / rgba[3].clamp(min=1e-6)
            coverage = (1 - outside / _FADE_MARGIN).clamp(min=0) * (directions[2] > 1e-3) * (distances[:, -1] > 0)
        return PlaneSamples(rgba, coverage, logits.view(*x.shape, 4), weights, distances)

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        camera, count = viewpoint.camera, _RAYS_PER_CHUNK[self.device.type]
        rays, mpis = camera_rays(camera, self.device), self.rig.nearest(camera, _NUM_BLENDED_MPIS)
        parts = [
            self._blend(mpis, rays[first : first + count], camera, geometry) for first in range(0, len(rays), count)
        ]
        sums = torch.cat(parts, 1).view(-1, camera.height, camera.width)
        inv_depth = sums[5::2] / sums[6::2].clamp(min=1e-12) if geometry else None
        return self.rig.to_rendering(viewpoint, sums[:4] / sums[4].clamp(min=1e-12), sums[4] == 0, inv_depth)

    def _blend(self, mpis: list[tuple[int, float]], rays: Rays, camera: Camera, geometry: bool) -> Tensor:
        """Return weighted sums [5 or 9, R] of color, alpha and 1, and then of the rows of `_inv_depth_sums`."""
        totals = []
        for mpi, weight in mpis:
            rendered = self.render_rays(mpi, rays)
            rows = [*rendered.rgba, torch.ones_like(rendered.coverage)]
            if geometry:
                rows += _inv_depth_sums(rendered, rays.directions.new_tensor(camera.forward) @ rays.directions)
            totals.append(torch.stack(rows) * (weight * rendered.coverage))
        return torch.stack(totals).sum(0)


def _inv_depth_sums(rendered: PlaneSamples, cosines: Tensor) -> list[Tensor]:
    """Return four rows [R]: the median inverse depth, whether there is one, the mean times alpha, and alpha.

    `cosines` [R] turn distance into depth.
    """
    inv_depth, alpha = 1 / (rendered.distances * cosines[:, None]).clamp(min=1e-9), rendered.weights.sum(1)
    median = soft_median(rendered.weights, inv_depth * (rendered.distances > 0))
    return [median, (alpha > 0.5).float(), (rendered.weights * inv_depth).sum(1), alpha]
