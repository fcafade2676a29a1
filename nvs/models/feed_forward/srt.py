"""SRT, the scene representation transformer, has no geometry (Sajjadi et al. 2022).

An encoder turns the photos' patches and their rays into a set of T latent vectors, or tokens. A ray attends to that set
for its colour. All rays are in the view space of the first photo.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.models.feed_forward.few_shot import FewShotMethod, FewShotNetwork, colors_over_white, view_space
from nvs.models.feed_forward.network import RenderedRays, TargetRays
from nvs.models.feed_forward.scenes import PosedImage
from nvs.models.fields.encodings.positional import PositionalEncoding
from nvs.models.method import Traits
from nvs.models.settings import setting

_RAY_COORDS = 9  # the direction, the point nearest to the origin, and the moment


@dataclass(frozen=True)
class Srt(FewShotMethod):
    name = "srt"
    purpose = "a pretrained transformer that gives each ray's colour, with no geometry (Sajjadi et al. 2022)"
    traits = Traits(has_geometry=False, is_pretrained=True, paper_steps=4_000_000, paper_hours=10_000)

    patch_size: int = setting(16, {2, 4, 8, 16, 32}, "The side of the pixels that make one token.", fixed=True)
    conv_blocks: int = setting(4, "[0, 5]", "Blocks of two convolutions, each of which halves the size.", fixed=True)
    conv_width: int = setting(96, "[1, 1024]", "The channels of the first convolution.", fixed=True)
    frequencies: int = setting(15, "[0, 24]", "Octaves of the rays' positional encoding.", fixed=True)
    width: int = setting(768, "[1, 4096]", "The channels of a token.", fixed=True)
    heads: int = setting(12, "[1, 64]", "The heads of each attention layer.", fixed=True)
    encoder_layers: int = setting(10, "[0, 64]", "Layers in which the tokens attend to one another.", fixed=True)
    decoder_layers: int = setting(2, "[1, 64]", "Layers in which a ray attends to the tokens.", fixed=True)
    num_sources: int = 5
    fewest_sources: int = 5
    targets_per_example: int = 3
    examples_per_step: int = 16
    rays_per_step: int = 32_768
    lr: float = 1e-4
    tuning_lr: float = 3e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % self.heads or self.max_size % self.patch_size or self.patch_size >> self.conv_blocks == 0:
            raise ValueError("width must be a multiple of heads, max_size of patch_size, and that of 2 ** conv_blocks")

    def small(self) -> Self:
        return replace(
            self,
            max_size=64,
            patch_size=8,
            conv_blocks=0,
            frequencies=3,
            width=96,
            heads=3,
            encoder_layers=1,
            examples_per_step=4,
            targets_per_example=2,
            rays_per_step=1536,
            muon=True,
            lr=4e-3,
            tuning_lr=5e-4,
            weight_decay=0.1,
        )

    def make_network(self) -> "SrtNetwork":
        return SrtNetwork(self)


@dataclass(frozen=True)
class _Encoding:
    space: tuple[np.ndarray, np.ndarray, float]  # the first photo's view space
    memory: Tensor  # [decoder layers, T, 2 C]: the keys and values of the tokens


class _Layer(nn.Module):
    """This is a transformer layer that normalizes before attention and before its MLP."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.memory = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width))
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), _mlp(width, 2 * width, width))

    def forward(self, values: Tensor, memory: Tensor) -> Tensor:
        """Let `values` [B, N, C] attend to the keys and values [B, T, 2 C] that `self.memory` made of some tokens."""
        parts = (self.query(values), *memory.chunk(2, 2))
        queries, keys, contents = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in parts)
        # For so few tokens, this takes a CPU half the time of torch's scaled_dot_product_attention.
        attended = (queries * queries.shape[3] ** -0.5 @ keys.mT).softmax(3) @ contents
        values = values + self.output(attended.transpose(1, 2).flatten(2))
        return values + self.mlp(values)


class SrtNetwork(FewShotNetwork):
    def __init__(self, settings: Srt) -> None:
        super().__init__(settings.max_size)
        width, self.encoding = settings.width, PositionalEncoding(settings.frequencies)
        self.patches_across = settings.max_size // settings.patch_size
        # Whatever size the convolutions do not take off is taken off first, by stacking neighbouring pixels.
        stacked = settings.patch_size >> settings.conv_blocks
        self.cnn, channels = nn.Sequential(nn.PixelUnshuffle(stacked)), 3 * stacked**2
        for block in range(settings.conv_blocks):
            hidden = settings.conv_width << block
            for conv in (nn.Conv2d(channels, hidden, 3, 1, 1), nn.Conv2d(hidden, channels := 2 * hidden, 3, 2, 1)):
                nn.init.kaiming_normal_(conv.weight)  # With torch's default, little of a photo would get through.
                self.cnn.extend([conv, nn.ReLU()])
        ray_width = 2 * self.encoding.width + 3 + _RAY_COORDS * (_RAY_COORDS + 1) // 2
        self.patch_embedding = _mlp(channels, 2 * width, width)
        self.source_ray_embedding, self.target_ray_embedding = (nn.Linear(ray_width, width) for _ in range(2))
        self.encoder = nn.ModuleList(_Layer(width, settings.heads) for _ in range(settings.encoder_layers))
        self.decoder = nn.ModuleList(_Layer(width, settings.heads) for _ in range(settings.decoder_layers))
        self.color = nn.Sequential(nn.LayerNorm(width), _mlp(width, 128, 3))

    def encode(self, sources: Sequence[Sequence[PosedImage]], rgba: Tensor) -> list[_Encoding]:
        spaces = [view_space(images[0]) for images in sources]
        parts = [self._patch_rays(image, spaces[index]) for index, images in enumerate(sources) for image in images]
        rays = self._encode_rays(rgba.new_tensor(np.concatenate(parts, 2)))
        with self.autocast():
            patches = self.cnn(2 * colors_over_white(rgba) - 1).permute(0, 2, 3, 1).flatten(0, 2)
            tokens = (self.patch_embedding(patches) + self.source_ray_embedding(rays)).unflatten(0, (len(sources), -1))
            for layer in cast(Sequence[_Layer], self.encoder):
                tokens = layer(tokens, layer.memory(tokens))
            memories = torch.stack([layer.memory(tokens) for layer in cast(Sequence[_Layer], self.decoder)], 1)
        return [_Encoding(*each) for each in zip(spaces, memories, strict=True)]

    def render_targets(self, encodings: Sequence[_Encoding], targets: Sequence[TargetRays]) -> list[RenderedRays]:
        rays = []
        for encoding, target in zip(encodings, targets, strict=True):
            (axes, origin, unit), directions = encoding.space, target.rays.directions
            start = directions.new_tensor(axes @ (target.camera.position - origin) / unit)
            rays.append(torch.stack([start[:, None].expand_as(directions), directions.new_tensor(axes) @ directions]))
        encoded = self._encode_rays(torch.cat(rays, 2)).unflatten(0, (len(targets), -1))
        with self.autocast():
            values = self.target_ray_embedding(encoded)
            for layer, memory in zip(self.decoder, torch.stack([each.memory for each in encodings], 1), strict=True):
                values = layer(values, memory)
            colors = self.color(values)
        # The range is a little wider than 0 to 1, so that the white background does not saturate the sigmoid.
        rgba = functional.pad(1.02 * colors.float().sigmoid() - 0.01, (0, 1), value=1.0)
        return [RenderedRays(each.T) for each in rgba]

    def _patch_rays(self, image: PosedImage, space: tuple[np.ndarray, np.ndarray, float]) -> np.ndarray:
        """Return the origins and unit directions [2, 3, patches] of the rays through the patches' centres."""
        (axes, origin, unit), camera = space, image.camera.resized(self.patches_across, self.patches_across)
        directions = axes @ camera.directions(camera.pixel_centres().reshape(-1, 2)).T
        start = axes @ (camera.position - origin) / unit
        return np.stack(np.broadcast_arrays(start[:, None], directions / np.linalg.norm(directions, axis=0)))

    def _encode_rays(self, rays: Tensor) -> Tensor:
        """Encode origins and unit directions [2, 3, N] as [N, C], by their Plücker coordinates.

        The products of those are included, since the distance between two lines is a function of them that attention's
        dot product can learn at once.
        """
        origins, directions = rays
        moments = torch.linalg.cross(origins, directions, dim=0)
        nearest = torch.linalg.cross(directions, moments, dim=0)
        coords = torch.cat([directions, nearest, moments])
        products = torch.cat([coords[index] * coords[index:] for index in range(_RAY_COORDS)])
        waves = (self.encoding.encode_vectors(each / 2) for each in (directions, nearest))
        return torch.cat([*waves, moments.T, products.T], 1)


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
