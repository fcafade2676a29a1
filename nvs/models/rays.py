"""This module generates camera rays and holds the samples along them. R counts rays, N samples, and S samples a ray."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nvs.geometry.camera import Camera


@dataclass(frozen=True)
class Rays:
    origins: Tensor  # [3, R]
    directions: Tensor  # [3, R], of unit length
    pixel_angles: Tensor  # [R]: the pixel's width at a distance of 1
    generator: torch.Generator | None = None  # only in training, for the parts that add noise
    views: Tensor | None = None  # int64 [R], only in training: the photo that each ray is from
    times: Tensor | None = None  # [R] from 0 to 1, only in a dynamic scene
    appearance: Tensor | None = None  # [C]: one appearance embedding for all rays, in place of their photos'
    keeps: Callable[[Tensor], Tensor] | None = None  # only in rendering: whether [...] points [3, ...] are to be drawn

    def __len__(self) -> int:
        return len(self.pixel_angles)

    def __getitem__(self, part: slice | Tensor) -> "Rays":
        views, times = (None if each is None else each[part] for each in (self.views, self.times))
        origins, directions = self.origins[:, part], self.directions[:, part]
        angles = self.pixel_angles[part]
        return replace(self, origins=origins, directions=directions, pixel_angles=angles, views=views, times=times)

    def detach(self) -> "Rays":
        return replace(self, origins=self.origins.detach(), directions=self.directions.detach())

    def intersect_cube(self, near: float) -> tuple[Tensor, Tensor]:
        """Return the entry and exit distances [R] for the cube from -1 to 1. A miss exits before it enters."""
        inv_directions = 1 / torch.where(self.directions.abs() < 1e-9, 1e-9, self.directions)
        middle, half = -self.origins * inv_directions, inv_directions.abs()  # of the ray's span in each slab
        return (middle - half).amax(0).clamp(min=near), (middle + half).amin(0)


@dataclass(frozen=True)
class RaySamples:
    """Samples are intervals along rays. They are [R, S], or packed into [N] if the rays have different numbers."""

    distances: Tensor  # of their midpoints
    lengths: Tensor
    ray_indices: Tensor | None = None  # int64 [N], if they are packed

    @classmethod
    def between(cls, edges: Tensor) -> "RaySamples":
        """Return the intervals between the ascending distances `edges` [R, S + 1]."""
        lengths = edges.diff()
        return cls(torch.add(edges[:, :-1], lengths, alpha=0.5), lengths)

    def broadcast(self, values: Tensor) -> Tensor:
        """Make the rays' `values` [..., R] broadcast with their samples."""
        if self.ray_indices is None:
            return values[..., None]
        return values.gather(-1, self.ray_indices.expand(*values.shape[:-1], -1))

    def repeat_rows(self, values: Tensor) -> Tensor:
        """Repeat each ray's row of `values` [R, C] for its samples, giving [N, C]."""
        if self.ray_indices is None:
            return values.repeat_interleave(self.distances.shape[1], 0)
        return values.index_select(0, self.ray_indices)

    def points(self, rays: Rays) -> tuple[Tensor, Tensor]:
        """Return the midpoints [3, ...], and the pixels' footprints there [...]."""
        points = torch.addcmul(self.broadcast(rays.origins), self.broadcast(rays.directions), self.distances)
        return points, self.broadcast(rays.pixel_angles) * self.distances


def pixel_grid(camera: Camera, device: torch.device) -> Tensor:
    """Return the homogeneous coordinates (x, y, 1) of each pixel's centre, as [3, H, W]."""
    y, x = torch.meshgrid(*(torch.arange(n, device=device) + 0.5 for n in (camera.height, camera.width)), indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)])


def image_plane_coords(camera: Camera, x: Tensor, y: Tensor) -> Tensor:
    """Convert pixel coordinates to those [2, ...] on the plane at depth 1, with x to the right and y up."""
    return torch.stack([(x - camera.cx) / camera.fx, (camera.cy - y) / camera.fy])


def generate_rays(poses: Tensor, coords: Tensor, pixel_angles: Tensor) -> Rays:
    """Return the rays through image-plane `coords` [2, R], differentiable by the `poses` [3 or 4, 4, R or 1]."""
    directions = poses[:3, 0] * coords[0] + poses[:3, 1] * coords[1] - poses[:3, 2]
    return Rays(poses[:3, 3].expand_as(directions), directions * (1 + coords.square().sum(0)).rsqrt(), pixel_angles)


def camera_rays(camera: Camera, device: torch.device) -> Rays:
    """Return a ray through every pixel's centre, row by row."""
    x, y, _ = pixel_grid(camera, device)
    pose = torch.from_numpy(camera.pose).to(device, torch.float32)
    pixel_angles = pose.new_full((camera.width * camera.height,), pixel_angle(camera))
    return generate_rays(pose[..., None], image_plane_coords(camera, x.flatten(), y.flatten()), pixel_angles)


def pixel_angle(camera: Camera) -> float:
    return (camera.fx * camera.fy) ** -0.5


def inverse(depth: Tensor) -> Tensor:
    """Turn depth into inverse depth, or back. Both are 0 where there is no surface."""
    return torch.where(depth > 0, depth.reciprocal(), 0)


def soft_median(weights: Tensor, values: Tensor) -> Tensor:
    """Return the median [R] of `values` [R, S] by compositing `weights` [R, S], or 0 where opacity stays below a half.

    A surface between two samples shows as a share of each, so this is the mean over the middle half of the weights.
    """
    cumulative = weights.cumsum(1)
    middle = cumulative.clamp(0.25, 0.75) - (cumulative - weights).clamp(0.25, 0.75)
    return (middle * values).sum(1) / middle.sum(1).clamp(min=1e-6) * (cumulative[:, -1] > 0.5)
