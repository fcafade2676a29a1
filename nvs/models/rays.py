"""Rays, and samples along them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nvs.geometry.camera import Camera


@dataclass(frozen=True)
class Rays:
    origins: Tensor  # [3, R]
    directions: Tensor  # [3, R], unit
    pixel_angles: Tensor  # [R]: the pixel's width at a distance of 1
    dice: torch.Generator | None = None  # in training, for the parts that add noise
    views: Tensor | None = None  # int64 [R], in training: the photo that each is from
    moments: Tensor | None = None  # [R] from 0 to 1, in a scene that moves
    appearance: Tensor | None = None  # [C], for all of them, in place of their photos'

    def __len__(self) -> int:
        return len(self.pixel_angles)

    def __getitem__(self, part: slice | Tensor) -> "Rays":
        views, moments = (None if each is None else each[part] for each in (self.views, self.moments))
        origins, directions = self.origins[:, part], self.directions[:, part]
        return Rays(origins, directions, self.pixel_angles[part], self.dice, views, moments, self.appearance)

    def detach(self) -> "Rays":
        return replace(self, origins=self.origins.detach(), directions=self.directions.detach())

    def cube_span(self, near: float) -> tuple[Tensor, Tensor]:
        """The distances [R] at which they enter and leave the cube from -1 to 1. A miss leaves before it enters."""
        slowness = 1 / torch.where(self.directions.abs() < 1e-9, 1e-9, self.directions)
        middle, half = -self.origins * slowness, slowness.abs()  # of the stretch between each pair of walls
        return (middle - half).amax(0).clamp(min=near), (middle + half).amin(0)


@dataclass(frozen=True)
class RaySamples:
    """Intervals along rays. They are [N] with the `rays` that they belong to, or [R, S] if every ray has as many."""

    distances: Tensor  # of their middles
    lengths: Tensor
    rays: Tensor | None = None  # int64 [N]

    @classmethod
    def between(cls, edges: Tensor) -> "RaySamples":
        """From rising distances [R, S + 1]."""
        lengths = edges.diff()
        return cls(torch.add(edges[:, :-1], lengths, alpha=0.5), lengths)

    def spread(self, values: Tensor) -> Tensor:
        """Each ray's `values` [..., R], so that they broadcast with its samples."""
        if self.rays is None:
            return values[..., None]
        return values.gather(-1, self.rays.expand(*values.shape[:-1], -1))

    def rows(self, values: Tensor) -> Tensor:
        """From [R, C] to [N, C]."""
        if self.rays is None:
            return values.repeat_interleave(self.distances.shape[1], 0)
        return values.index_select(0, self.rays)

    def points(self, rays: Rays) -> tuple[Tensor, Tensor]:
        """Where they are [3, ...], and the pixels' footprints there [...]."""
        points = torch.addcmul(self.spread(rays.origins), self.spread(rays.directions), self.distances)
        return points, self.spread(rays.pixel_angles) * self.distances


def pixel_grid(camera: Camera, device: torch.device) -> Tensor:
    """[3, H, W]: (x, y, 1) of each pixel's centre."""
    y, x = torch.meshgrid(*(torch.arange(n, device=device) + 0.5 for n in (camera.height, camera.width)), indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)])


def image_plane_coords(camera: Camera, x: Tensor, y: Tensor) -> Tensor:
    """[2, ...]: how far right and up the rays through picture coordinates go for each unit of depth."""
    return torch.stack([(x - camera.cx) / camera.fx, (camera.cy - y) / camera.fy])


def generate_rays(poses: Tensor, slopes: Tensor, pixel_angles: Tensor) -> Rays:
    """`poses` are [3 or 4, 4, R or 1], and the rays are differentiable by them."""
    directions = poses[:3, 0] * slopes[0] + poses[:3, 1] * slopes[1] - poses[:3, 2]
    return Rays(poses[:3, 3].expand_as(directions), directions * (1 + slopes.square().sum(0)).rsqrt(), pixel_angles)


def camera_rays(camera: Camera, device: torch.device) -> Rays:
    """Through every pixel's centre, row by row."""
    x, y, _ = pixel_grid(camera, device)
    pose = torch.from_numpy(camera.pose).to(device, torch.float32)
    pixel_angles = pose.new_full((camera.width * camera.height,), pixel_angle(camera))
    return generate_rays(pose[..., None], image_plane_coords(camera, x.flatten(), y.flatten()), pixel_angles)


def pixel_angle(camera: Camera) -> float:
    return (camera.fx * camera.fy) ** -0.5
