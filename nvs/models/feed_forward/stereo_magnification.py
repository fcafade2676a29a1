"""Stereo magnification (Zhou et al. 2018) predicts a multiplane image (MPI) from two photos' plane-sweep volume.

The paper's network stacks all P planes as the channels of a 2D U-Net, so each plane has to learn stereo for itself. The
small size shares its weights across the planes, as Srinivasan et al. (2019) do with 3D convolutions.
"""

from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.geometry.camera import Camera, Window
from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.feed_forward.network import Network, RenderedRays, Sources, TargetRays, color_error, composite
from nvs.models.feed_forward.projection import project
from nvs.models.feed_forward.scenes import Example, PosedImage, PosedScene, nearest_views
from nvs.models.image_based.photos import reproject
from nvs.models.method import Traits
from nvs.models.rays import pixel_grid
from nvs.models.settings import setting

_MULTIPLE = 8  # of the planes' sides, for the U-Nets' strides
_MARGIN = 0.04  # The planes reach beyond the reference photo by this share of its longer side.
_NEIGHBORS = 5  # An example's second photo and its target are among so many of the reference's nearest.
_FEATURES = 8


@dataclass(frozen=True)
class StereoMagnification(FeedForwardMethod):
    name: ClassVar[str] = "stereo-magnification"
    purpose: ClassVar[str] = "pretrained: a multiplane image from two photos; for views near that pair"
    traits: ClassVar[Traits] = Traits(is_pretrained=True, min_sources=2, paper_steps=600_000, paper_hours=170)
    unused_settings: ClassVar[tuple[str, ...]] = ("num_sources",)

    num_sources: int = 2
    rays_per_step: int = 65_536
    lr: float = 2e-4
    tuning_lr: float = 1e-4
    num_planes: int = setting(32, {16, 32, 64, 128}, "The planes, which are evenly spaced in disparity.", fixed=True)
    width: int = setting(64, "[4, 256]", "The channels of the U-Net's first level.", fixed=True)
    share_planes: bool = setting(False, None, "Whether a 3D U-Net takes the place of the paper's.", fixed=True)
    crop_size: int = setting(1024, "[16, 8192]", "The side of the part of the reference photo that a step takes.")
    depth_weight: float = setting(0.0, "[0, 100]", "The weight of the depth loss, on scenes that have exact depth.")

    def small(self) -> Self:
        network = replace(self, share_planes=True, width=16, max_size=512, crop_size=56)
        return replace(network, rays_per_step=2048, lr=3e-3, tuning_lr=5e-4, depth_weight=0.02)

    def make_network(self) -> "MpiNetwork":
        return MpiNetwork(self)

    def choose_sources(self, scene: PosedScene, camera: Camera) -> list[int]:
        """The nearest photo is the reference, which the planes face."""
        return nearest_views(scene, camera)[:2]

    def draw_example(self, scene: PosedScene, rng: np.random.Generator) -> Example:
        """The target may lie between the pair or beyond it. The reference and the target are cropped to one place."""
        first = int(rng.integers(len(scene.cameras)))
        others = [index for index in nearest_views(scene, scene.cameras[first]) if index != first]
        second, third = rng.choice(others[:_NEIGHBORS], 2, replace=False).tolist()
        pair = [index for index in nearest_views(scene, scene.cameras[third]) if index in (first, second)]
        reference, other, target = (scene.image(index) for index in (*pair, third))
        camera = reference.camera
        reference = reference.cut(self._window(camera, rng.random(2) * (camera.width, camera.height)))
        camera = reference.camera
        depth = scene.typical_depth if reference.depth is None else float(reference.depth.median())
        middle = camera.position + depth * camera.directions(np.array([camera.width, camera.height]) / 2)
        return Example([reference, other], [target.cut(self._window(target.camera, target.camera.project(middle)[0]))])

    def _window(self, camera: Camera, middle: np.ndarray) -> Window:
        size = np.minimum(self.crop_size, whole := np.array([camera.width, camera.height]))
        left, top = np.clip(np.nan_to_num(middle) - size / 2, 0, whole - size).astype(int).tolist()
        return left, top, left + int(size[0]), top + int(size[1])


@dataclass(frozen=True)
class Planes:
    """These are P planes that face a camera and fill its image."""

    camera: Camera
    depths: Tensor  # [P], ascending

    def sweep(self, camera: Camera, values: Tensor, stride: int = 1) -> tuple[Tensor, Tensor]:
        """Warp another camera's `values` [C, h, w] onto each plane, at 1 / `stride` of the planes' resolution.

        Return the plane-sweep volume [P, C, H, W], and where [P, 1, H, W] that camera sees it.
        """
        own = self.camera.scaled(1 / stride)
        places, inv_depth = reproject(own, camera, pixel_grid(own, values.device), 1 / self.depths[:, None, None])
        coords = places[0].clamp(-2, 2)
        seen = (inv_depth > 0) & (coords.abs().amax(-1) <= 1)
        return _sample(values.float().expand(len(coords), -1, -1, -1), coords), seen[:, None].float()


@dataclass(frozen=True)
class PredictedMpi:
    planes: Planes
    rgba: Tensor  # [P, 4, H, W], with straight alpha
    losses: dict[str, Tensor] = field(default_factory=dict)


class MpiNetwork(Network):
    chunk_size = 8192

    def __init__(self, method: StereoMagnification) -> None:
        super().__init__()
        self.method, count, width = method, method.num_planes, method.width
        if method.share_planes:
            self.features = nn.Sequential(
                *(nn.Conv2d(3, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 16, 3, 1, 1), nn.ReLU()),
                nn.Conv2d(16, _FEATURES + 4, 3, 1, 1),
            )
            self.unet = UNet(3, _FEATURES + 8, [width, 2 * width, 3 * width], 4)
        else:
            self.unet = UNet(2, 3 * (count + 1), [width, 2 * width, 4 * width, 8 * width], 2 * count + 3)

    def encode_scene(self, sources: Sources) -> PredictedMpi:
        reference, other = (image.inpainted() for image in sources.images)
        camera, (near, far) = reference.camera, reference.bounds
        margin = max(4, round(_MARGIN * max(camera.width, camera.height)))
        right, bottom = (margin + -(side + 2 * margin) % _MULTIPLE for side in (camera.width, camera.height))
        depths = 1 / torch.linspace(1 / near, 1 / far, self.method.num_planes, device=reference.rgba.device)
        planes = Planes(camera.cut((-margin, -margin, camera.width + right, camera.height + bottom)), depths)
        padding = margin, right, margin, bottom
        color = functional.pad(reference.color[None], padding, "replicate")
        if not self.method.share_planes:
            return PredictedMpi(planes, self._stacked(color, planes.sweep(other.camera, other.color)[0]))
        inside = functional.pad(torch.ones_like(reference.rgba[None, :1]), padding)
        rgba, weights = self._shared(planes, color, inside, other)
        if reference.depth is None or not self.method.depth_weight:
            return PredictedMpi(planes, rgba)
        loss = _depth_loss(weights[:, 0, margin:-bottom, margin:-right], reference.depth, reference.bounds)
        return PredictedMpi(planes, rgba, {"depth": self.method.depth_weight * loss})

    def _stacked(self, color: Tensor, swept: Tensor) -> Tensor:
        """The paper's network gives each plane's alpha, and blends its colour from the reference and one background."""
        with self.autocast():
            outputs = self.unet(2 * torch.cat([color, swept]).flatten(0, 1)[None] - 1)
        alpha, blend, background = outputs[0].float().sigmoid().split([len(swept), len(swept), 3])
        return torch.cat([torch.lerp(background[None], color, blend[:, None]), alpha[:, None]], 1)

    def _shared(self, planes: Planes, color: Tensor, inside: Tensor, other: PosedImage) -> tuple[Tensor, Tensor]:
        """Return the planes [P, 4, H, W], and their compositing weights [P, 1, H, W] in the reference camera.

        `color` [1, 3, H, W] is the padded reference, and `inside` [1, 1, H, W] is 0 in the padding. The network works
        on a cost volume of half the resolution. Colours that disagree at full resolution then sharpen its edges.
        """
        swept, seen = planes.sweep(other.camera, other.color)
        mismatch = (swept - color).abs().mean(1, keepdim=True) * seen * inside
        with self.autocast():
            own, theirs = (self.features(4 * each - 2)[0].float() for each in (color, other.color[None]))
        matching = [functional.normalize(each[:_FEATURES], dim=0) for each in (own, theirs)]
        warped, half_seen = planes.sweep(other.camera, matching[1], stride=2)
        half_inside = functional.avg_pool2d(inside, 2)
        costs, both = (warped - matching[0]).abs(), half_seen * half_inside
        parts = [3 * costs * both, 8 * functional.avg_pool2d(mismatch, 2), both, half_inside, own[None, _FEATURES:]]
        parts.append(torch.linspace(-1, 1, len(swept), device=color.device)[:, None, None, None])
        volume = torch.cat([part.expand(len(swept), -1, *both.shape[2:]) for part in parts], 1)
        with self.autocast():
            outputs = self.unet(volume.transpose(0, 1)[None].contiguous(memory_format=torch.channels_last_3d))
        outputs = outputs[0].transpose(0, 1).float().contiguous()
        logits, sharpening, from_other, from_fill = _resized(outputs, color).split(1, 1)

        # A softmax over the planes gives the weights, from which alpha follows. So the last plane is opaque.
        weights = (4 * logits - 20 * sharpening * mismatch).softmax(0) + 1e-7
        transmittance = weights.flip(0).cumsum(0).flip(0)
        # What the reference cannot see takes the colours of its surroundings that lie as far back or further.
        visible = transmittance.detach() * inside
        plane_color = torch.lerp(_inpainted(color, visible), color, (6 * visible - 2 - from_fill).sigmoid())
        plane_color = torch.lerp(plane_color, swept, (from_other - 1).sigmoid() * seen)
        return torch.cat([plane_color, weights / transmittance], 1), weights

    def render_rays(self, encoding: PredictedMpi, target: TargetRays) -> RenderedRays:
        camera, origins = encoding.planes.camera, target.rays.origins
        axis = origins.new_tensor(camera.forward)
        start = float((target.camera.position - camera.position) @ camera.forward)
        rate = axis @ target.rays.directions / target.cosines  # of the planes' depth, by the target's
        depths = (encoding.planes.depths - start) / rate.clamp(min=1e-3)[:, None]
        coords = project([camera], target.points(depths))[0].permute(2, 0, 1, 3)
        samples = _sample(encoding.rgba, coords)[:, :, 0].permute(2, 0, 1)
        alphas = samples[..., 3] * (depths > 0) * (rate > 1e-3)[:, None]
        return replace(composite(target, depths.clamp(min=1e-6), alphas, samples[..., :3]), losses=encoding.losses)

    def ray_losses(self, rendered: RenderedRays, image: PosedImage, pixels: Tensor) -> dict[str, Tensor]:
        return {"color": color_error(rendered, image, pixels, power=1)}


class UNet(nn.Module):
    """A U-Net of 2 or 3 dimensions, whose levels have the given `widths` and halve every side."""

    def __init__(self, dimensions: int, inputs: int, widths: list[int], outputs: int) -> None:
        super().__init__()
        conv = nn.Conv2d if dimensions == 2 else nn.Conv3d

        def layer(before: int, after: int, stride: int = 1, dilation: int = 1) -> nn.Module:
            made = conv(before, after, 3, stride, dilation, dilation)
            nn.init.kaiming_normal_(made.weight)
            return nn.Sequential(made, *([nn.GroupNorm(1, after)] if dimensions == 2 else []), nn.ReLU())

        steps, deepest = list(pairwise(widths)), widths[-1]
        self.first, self.last = layer(inputs, widths[0]), conv(widths[0], outputs, 1)
        self.down = nn.ModuleList(
            nn.Sequential(layer(fine, coarse, 2), layer(coarse, coarse)) for fine, coarse in steps
        )
        self.middle = nn.Sequential(*(layer(deepest, deepest, dilation=2) for _ in range(3 if dimensions == 2 else 1)))
        self.narrow = nn.ModuleList(conv(coarse, fine, 1) for fine, coarse in steps)
        self.up = nn.ModuleList(layer(fine, fine) for fine, _ in steps)
        self.last.weight.data.mul_(0.1)

    def forward(self, inputs: Tensor) -> Tensor:
        levels = [self.first(inputs)]
        for down in self.down:
            levels.append(down(levels[-1]))
        values = levels[-1] + self.middle(levels.pop())
        for narrow, up, skip in reversed(list(zip(self.narrow, self.up, levels, strict=True))):
            values = up(skip + functional.interpolate(narrow(values), scale_factor=2.0))
        return self.last(values)


def _sample(planes: Tensor, coords: Tensor) -> Tensor:
    return functional.grid_sample(planes, coords, "bilinear", "border", align_corners=False)


def _resized(values: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(values, like.shape[2:], mode="bilinear")


def _inpainted(color: Tensor, weights: Tensor) -> Tensor:
    """Return local means [P, 3, H, W] of `color` [1, 3, H, W] by `weights` [P, 1, H, W], wider where those are low."""
    sums = functional.avg_pool2d(torch.cat([color * weights, weights], 1), 4)
    near, wide = (functional.avg_pool2d(sums, side, 1, side // 2) for side in (3, 7))
    sums = near + 0.1 * wide + 1e-3 * sums.mean((2, 3), keepdim=True)
    return _resized(sums[:, :3] / sums[:, 3:], color)


def _depth_loss(weights: Tensor, depth: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Return the cross-entropy of `weights` [P, H, W] with the two planes around the true `depth` [H, W]."""
    (near, far), last = bounds, len(weights) - 1
    place = ((1 / near - 1 / depth.clamp(near, far)) / (1 / near - 1 / far) * last).clamp(0, last - 1e-3)
    before, after = weights.gather(0, torch.stack([place, place + 1]).long()).log()
    return -(torch.lerp(before, after, place.frac()) * (depth > 0)).mean()
