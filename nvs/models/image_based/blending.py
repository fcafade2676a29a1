"""This is the camera blending of unstructured lumigraph rendering (Buehler et al. 2001), evaluated at every pixel.

Given the depth of a proxy surface, each photo gets a penalty at each pixel. The few with the least are blended, with
weights that reach 0 at the penalty of the best one that is left out, so that no photo appears or vanishes at once.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.models.image_based.photos import SourcePhotos, reproject, sample_image
from nvs.models.rays import pixel_grid

# From a photo's index, places in it [1, H, W, 2] and the inverse depths there [H, W], it tells which [H, W] are hidden.
OcclusionTest = Callable[[int, Tensor, Tensor], Tensor]

_CANDIDATES_PER_PHOTO = 2  # For each photo that a pixel may blend, this many of the nearest cameras are scored.
_MIN_PENALTY = 1e-9  # in radians. It keeps the weight finite where a photo has the very ray that is wanted.
FEATHER = 0.05  # A photo fades out towards its border over this share of each side.
OCCLUSION_FACTOR = 20.0  # on the penalty of a photo that does not see the point, which then serves as a last resort


@dataclass(frozen=True)
class Blending:
    count: int = 8  # of photos at a pixel
    resolution_weight: float = 0.1  # radians of penalty for a photo that is twice as far from the point as the view

    def render(
        self, photos: SourcePhotos, camera: Camera, inv_depth: Tensor, is_hidden: OcclusionTest | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the premultiplied RGBA [4, H, W] over a positive `inv_depth` [H, W], and the holes [H, W]."""
        grid, candidates = pixel_grid(camera, inv_depth.device), self.candidates(photos, camera)
        rays = torch.tensordot(grid.new_tensor(np.linalg.inv(camera.projection()[:, :3])), grid, 1)
        # The paper's weight, (1 - penalty / threshold) / penalty, is a difference of two reciprocal penalties.
        scores, places = grid.new_zeros(max(len(candidates), self.count + 1), *inv_depth.shape), []
        for score, (index, fade) in zip(scores, candidates, strict=False):
            source = photos.rig.cameras[index]
            coords, expected = reproject(camera, source, grid, inv_depth)
            penalty = self._penalty(rays, inv_depth, source.position - camera.position)
            if is_hidden is not None:
                penalty = torch.where(is_hidden(index, coords, expected), OCCLUSION_FACTOR * penalty, penalty)
            across, down = ((1 - coords[0].abs()) / (2 * FEATHER)).clamp_(0, 1).unbind(-1)
            score.copy_(fade * across * down * photos.shows(index, coords) / penalty)
            places.append(coords)
        weights = scores.sub_(0.999 * scores.topk(self.count + 1, 0).values[-1]).clamp_(min=0)  # Ties keep a weight.
        total, rgba = weights.sum(0), grid.new_zeros(4, *inv_depth.shape)
        for weight, (index, _), coords in zip(weights, candidates, places, strict=False):
            if weight.any():
                zoom = camera.fx / photos.rig.cameras[index].fx
                rgba.addcmul_(sample_image(photos.images[index], coords, zoom), weight)
        return rgba.div_(total.clamp(min=1e-20)).clamp_(0, 1), total == 0

    def candidates(self, photos: SourcePhotos, camera: Camera) -> list[tuple[int, float]]:
        """Return the nearest photos, each with a factor on its score that falls to 0 before another replaces it."""
        nearest = photos.rig.nearest(camera, _CANDIDATES_PER_PHOTO * self.count)
        full = nearest[2 * len(nearest) // 3][1]
        return [(index, min(1.0, weight / full)) for index, weight in nearest]

    def _penalty(self, rays: Tensor, inv_depth: Tensor, baseline: np.ndarray) -> Tensor:
        """Return the angle [H, W] at each point between the view and a photo, plus the penalty for resolution.

        The photo's ray is along `rays` [3, H, W] - `inv_depth` * `baseline`, which loses no precision near the photo.
        """
        squared = rays.square().sum(0)
        crossed = torch.tensordot(rays.new_tensor(np.cross(np.eye(3), baseline)), rays, 1)
        sine = inv_depth * crossed.square().sum(0).sqrt_()
        cosine = squared - inv_depth * torch.tensordot(rays.new_tensor(baseline), rays, 1)
        further = (torch.hypot(sine, cosine) / squared - 1).clamp_(min=0)
        return torch.atan2(sine, cosine) + self.resolution_weight * further + _MIN_PENALTY
