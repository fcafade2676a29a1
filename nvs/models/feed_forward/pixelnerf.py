"""pixelNeRF is a radiance field that is conditioned on image features at each point's projections (Yu et al. 2021).

N counts the points at which the field is evaluated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.formats.hub import locate_weights
from nvs.geometry.camera import Camera
from nvs.kernels.ops.proposal import resample
from nvs.models.feed_forward.few_shot import FewShotMethod, FewShotNetwork, colors_over_white, view_space
from nvs.models.feed_forward.network import Network, RenderedRays, TargetRays, composite
from nvs.models.feed_forward.projection import project, sample_features
from nvs.models.feed_forward.resnet import ResNet
from nvs.models.feed_forward.scenes import PosedImage
from nvs.models.fields.encodings.positional import PositionalEncoding
from nvs.models.method import Traits
from nvs.models.settings import setting

_DENSITY_GAIN = 32  # An activation of 1 is this optical depth between the near and the far plane.
_LOGIT_GAIN = 4  # With this a short run soon reaches both empty and opaque.
_ROW_UNIT = 1024  # A CPU compiles its matrix products anew for each shape, so the points are padded to a multiple.


@dataclass(frozen=True)
class PixelNerf(FewShotMethod):
    name = "pixelnerf"
    purpose = "a pretrained field that reads image features, from one photo or a few (Yu et al. 2021)"
    traits = Traits(is_pretrained=True, paper_steps=400_000, paper_hours=144)

    backbone: str | None = setting(None, None, "A ResNet to start from: a hub name, or a folder.", fixed=True)
    encoder_width: int = setting(64, "[1, 512]", "The channels of the ResNet's first stage.", fixed=True)
    encoder_blocks: tuple[int, ...] = setting((3, 4, 6), "[1, 64]", "Each stage's blocks.", length="[1, 4]", fixed=True)
    features: int = setting(512, "[1, 4096]", "The channels of a photo's feature map.", fixed=True)
    frequencies: int = setting(6, "[0, 24]", "Octaves of the positional encoding.", fixed=True)
    width: int = setting(512, "[2, 4096]", "The width of the field's residual blocks.", fixed=True)
    view_blocks: int = setting(3, "[1, 16]", "The blocks that run for each source, before pooling.", fixed=True)
    pooled_blocks: int = setting(2, "[0, 16]", "The blocks after pooling.", fixed=True)
    pooling_heads: int = setting(0, "[0, 64]", "Groups of channels that each weight the sources, if any.", fixed=True)
    normalize: bool = setting(False, None, "Whether the blocks normalize their activations, as Muon needs.", fixed=True)
    visual_hull: bool = setting(False, None, "Whether to skip what a source shows as transparent.", fixed=True)
    coarse_samples: int = setting(64, "[2, 1024]", "Stratified samples on a ray.")
    fine_samples: int = setting(32, "[0, 1024]", "Further samples for a second field, if any.", fixed=True)
    encoder_lr_scale: float = setting(1.0, "[0, 10]", "A factor on the learning rate of the image encoder.")
    examples_per_step: int = 4
    lr: float = 1e-4
    tuning_lr: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % max(self.pooling_heads, 1):
            raise ValueError("pooling_heads must divide width")

    def small(self) -> Self:
        return replace(
            self,
            max_size=64,
            encoder_width=32,
            encoder_blocks=(1, 2),
            features=32,
            frequencies=3,
            width=64,
            view_blocks=1,
            pooling_heads=4,
            normalize=True,
            visual_hull=True,
            coarse_samples=24,
            fine_samples=0,
            examples_per_step=8,
            targets_per_example=1,
            rays_per_step=1024,
            muon=True,
            lr=4e-3,
            encoder_lr_scale=0.5,
            tuning_lr=5e-4,
            weight_decay=0.1,
        )

    def lr_scales(self) -> dict[str, float]:
        return dict.fromkeys(("resnet", "pyramid"), self.encoder_lr_scale)

    def make_network(self) -> "PixelNerfNetwork":
        return PixelNerfNetwork(self)

    def initialize(self, network: Network) -> None:
        if self.backbone:
            file = locate_weights(self.backbone, "backbone", "a ResNet", "--set backbone")
            cast(PixelNerfNetwork, network).resnet.load_backbone(file)


@dataclass(frozen=True)
class _Encoding:
    cameras: Sequence[Camera]
    rgba: Tensor  # [V, 4, size, size]
    features: Sequence[Tensor]  # V maps [C, size / 2, size / 2]
    axes: Tensor  # [V, 3, 3]; this and the next two are the sources' view spaces
    origins: Tensor  # [V, 3, 1]
    units: Tensor  # [V, 1, 1]


class _FeaturePyramid(nn.Module):
    """This merges the ResNet's levels from coarse to fine, which is cheaper than concatenating them at full size."""

    def __init__(self, widths: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.laterals = nn.ModuleList(nn.Conv2d(width, outputs, 1) for width in widths)
        self.mix = nn.Conv2d(outputs, outputs, 3, 1, 1)

    def forward(self, levels: Sequence[Tensor]) -> Tensor:
        finest, *middle, maps = (lateral(level) for lateral, level in zip(self.laterals, levels, strict=True))

        def merged(coarse: Tensor, fine: Tensor) -> Tensor:
            return functional.interpolate(coarse.float(), fine.shape[2:], mode="bilinear") + fine

        maps = reduce(merged, reversed(middle), maps)
        return merged(maps + self.mix(maps.relu()), finest)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int, normalize: bool) -> None:
        """With Muon, nearly all hidden units die unless layer normalization takes the place of the first ReLU."""
        super().__init__()
        self.before = nn.LayerNorm(width, elementwise_affine=False) if normalize else nn.ReLU()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        nn.init.zeros_(self.second.weight)

    def forward(self, values: Tensor) -> Tensor:
        return self.second(self.first(self.before(values)).relu_()).add_(values)


class _Field(nn.Module):
    """The first blocks see one source each, and have its features added. The others see the mean over the sources."""

    def __init__(self, inputs: int, settings: PixelNerf) -> None:
        super().__init__()
        width, normalize, self.heads = settings.width, settings.normalize, settings.pooling_heads
        self.first = nn.Linear(inputs, width)
        self.conditions = nn.ModuleList(nn.Linear(settings.features, width, False) for _ in range(settings.view_blocks))
        self.view_blocks = nn.ModuleList(_ResidualBlock(width, normalize) for _ in range(settings.view_blocks))
        self.pooling = nn.Linear(width, self.heads) if self.heads else nn.Identity()
        self.pooled_blocks = nn.Sequential(*(_ResidualBlock(width, normalize) for _ in range(settings.pooled_blocks)))
        self.last = nn.Linear(width, 4)

    def forward(self, inputs: Tensor, features: Tensor) -> Tensor:
        """Map `inputs` [V, N, I] and `features` [V, N, C] to colours and densities [N, 4], before their activations."""
        views, count = inputs.shape[:2]
        values, features = self.first(inputs.flatten(0, 1)), features.flatten(0, 1)
        for condition, block in zip(self.conditions, self.view_blocks, strict=True):
            values = block(condition(features).add_(values))
        values = values.view(views, count, -1)
        if self.heads:
            weights = self.pooling(values).softmax(0)
            pooled = (values.unflatten(2, (self.heads, -1)) * weights[..., None]).sum(0).flatten(1)
        else:
            pooled = values.mean(0)
        return self.last(self.pooled_blocks(pooled).relu())


class PixelNerfNetwork(FewShotNetwork):
    def __init__(self, settings: PixelNerf) -> None:
        super().__init__(settings.max_size)
        self.settings, self.encoding = settings, PositionalEncoding(settings.frequencies)
        self.chunk_size = max(32, 2**16 // settings.width)
        normalize = settings.normalize and not settings.backbone
        self.resnet = ResNet(settings.encoder_width, settings.encoder_blocks, normalize)
        self.pyramid = _FeaturePyramid(self.resnet.widths, settings.features)
        inputs = self.encoding.width + 13  # see _gather
        self.fields = nn.ModuleList(_Field(inputs, settings) for _ in range(2 if settings.fine_samples else 1))

    def encode(self, sources: Sequence[Sequence[PosedImage]], rgba: Tensor) -> list[_Encoding]:
        with self.autocast():
            maps = iter(self.pyramid(self.resnet(colors_over_white(rgba))).unbind())
        encodings = []
        for images, pixels in zip(sources, rgba, strict=True):
            spaces = zip(*map(view_space, images), strict=True)
            axes, origins, units = (rgba.new_tensor(np.array(each)) for each in spaces)
            cameras, features = [image.camera for image in images], [next(maps) for _ in images]
            encodings.append(_Encoding(cameras, pixels, features, axes, origins[..., None], units[:, None, None]))
        return encodings

    def render_targets(self, encodings: Sequence[_Encoding], targets: Sequence[TargetRays]) -> list[RenderedRays]:
        fractions = [target.stratified(self.settings.coarse_samples) for target in targets]
        coarse = self._render(self.fields[0], encodings, targets, fractions)
        if not self.settings.fine_samples:
            return coarse
        fractions = [self._refined(*each) for each in zip(targets, fractions, coarse, strict=True)]
        fine = self._render(self.fields[1], encodings, targets, fractions)
        return [replace(rendered, coarse=first) for rendered, first in zip(fine, coarse, strict=True)]

    def _refined(self, target: TargetRays, fractions: Tensor, coarse: RenderedRays) -> Tensor:
        """Add samples to the `fractions` [R, S], in proportion to their weights."""
        assert coarse.weights is not None
        count, jitter = self.settings.fine_samples, target.stratified(1)[:, 0]
        drawn = resample(_edges(fractions), coarse.weights, count - 1, jitter, 1e-3)
        return torch.cat([fractions, drawn], 1).sort().values

    def _render(
        self, field: nn.Module, encodings: Sequence[_Encoding], targets: Sequence[TargetRays], fractions: list[Tensor]
    ) -> list[RenderedRays]:
        """Render each target with samples at its `fractions` [R, S] of the way from near to far."""
        depths = [target.depths(each, in_disparity=False) for target, each in zip(targets, fractions, strict=True)]
        kept, inputs, features = zip(*map(self._gather, encodings, targets, depths), strict=True)
        counts = [len(each) for each in kept]
        with self.autocast():
            raw = field(_padded(inputs), _padded(features))[: sum(counts)].float()
        densities = _DENSITY_GAIN * functional.softplus(_LOGIT_GAIN * raw[:, 3:] - 1)
        results = []
        for index, values in enumerate(torch.cat([raw[:, :3].sigmoid(), densities], 1).split(counts)):
            target, shape = targets[index], depths[index].shape
            samples = values.new_zeros(shape.numel(), 4).index_copy(0, kept[index], values).view(*shape, 4)
            alphas = 1 - (samples[..., 3] * (_edges(fractions[index]).diff() / -target.cosines[:, None])).exp()
            results.append(composite(target, depths[index], alphas, samples[..., :3]))
        return results

    def _gather(self, sources: _Encoding, target: TargetRays, depths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the indices [N] of the samples that are not skipped, their inputs [V, N, I] and features [V, N, C]."""
        points, views = target.points(depths).flatten(1), len(sources.cameras)
        coords, source_depths, _ = project(sources.cameras, points)
        kept = torch.arange(depths.numel(), device=depths.device)
        if self.settings.visual_hull:
            alphas = sample_features(sources.rgba[:, 3:].unbind(), coords)[..., 0]
            kept = kept[((alphas > 0) | (source_depths <= 0)).all(0)]
            points, coords = points[:, kept], coords[:, kept]
        positions = (sources.axes @ (points - sources.origins) / sources.units).transpose(0, 1)  # [3, V, N]
        squared_radii = positions.square().sum(0)[..., None].clamp(max=4)
        rgba = 2 * sample_features(sources.rgba.unbind(), coords) - 1
        inputs = (
            self.encoding.encode_vectors(positions.flatten(1)).unflatten(0, positions.shape[1:]),
            (sources.axes @ target.rays.directions[:, kept // depths.shape[1]]).mT,
            # A long run could do without the rest, which are scaled to a range of about 2.
            2 * squared_radii - 1,
            rgba,
            4 * (rgba - rgba.mean(0)).abs(),  # whether the sources agree
            torch.full_like(squared_radii, 4 / views - 2),  # their number, which a mean hides
        )
        return kept, torch.cat(inputs, 2), sample_features(sources.features, coords)


def _edges(fractions: Tensor) -> Tensor:
    """Return the edges [R, S + 1] of the intervals, from 0 to 1, that are nearest to ascending `fractions` [R, S]."""
    return functional.pad(functional.pad((fractions[:, 1:] + fractions[:, :-1]) / 2, (1, 0)), (0, 1), value=1.0)


def _padded(parts: Sequence[Tensor]) -> Tensor:
    """Join `parts` [V, N, C] along N."""
    (views, _, channels), count = parts[0].shape, sum(part.shape[1] for part in parts)
    return torch.cat([*parts, parts[0].new_zeros(views, _ROW_UNIT - count % _ROW_UNIT, channels)], 1)
