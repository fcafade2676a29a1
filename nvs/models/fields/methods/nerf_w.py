"""NeRF in the Wild (Martin-Brualla et al. 2021) is built here on `field`.

An appearance embedding gives each photo its own lighting, and a transient layer keeps its occluders out of the field.
No other photo can tell an occluder's depth, so that layer is flat. Its embedding is the photo's patch of a hash grid.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from nvs.kernels.field_layout import WIDTH_UNIT
from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.compositing import ray_sums, ray_weights
from nvs.models.base import Viewpoint
from nvs.models.fields.config import log_lerp
from nvs.models.fields.encodings.hash_grid import TABLE_SIZES, HashEncoding
from nvs.models.fields.encodings.positional import SH_WIDTH, sh_encoding
from nvs.models.fields.methods.field import DampedHashGridMethod
from nvs.models.fields.model import FieldModel, FieldParts
from nvs.models.fields.networks import FusedMlp, make_mlp
from nvs.models.fields.pixel_pool import PixelBatch
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits
from nvs.models.rays import Rays, RaySamples
from nvs.models.settings import Renames, setting

_FIT_PIXELS, _FIT_STEPS = 1024, 60
_FIT_LR = 0.3  # in standard deviations of the training photos' embeddings
_PATCHES = 48  # along each side of the cube, which makes one for each view of the largest project
_MIN_RES = 4  # cells along a patch, of which one stays clear on each side
# The sparsity loss is concave above this optical depth. A linear one lets a faint veil take over the lighting.
_SPARSITY_KNEE = 0.1
_INIT_SHIFT = -0.5  # before the softplus; a thinner start lets the field take in occluders before the layer does


class AppearanceColor(nn.Module):
    """A network takes the features, the ray's direction and an appearance embedding, which the density never sees."""

    def __init__(
        self, features: int, hidden: tuple[int, ...], photos: int, width: int, noise: float, generator: torch.Generator
    ) -> None:
        """Training adds `noise` to the embeddings, so that those between the photos' own look right too."""
        super().__init__()
        self.head, self.noise = make_mlp(features + SH_WIDTH + width, hidden, 3, generator), noise
        self.embeddings = nn.Parameter(torch.zeros(photos, width, device="cpu"))

    def forward(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        if rays.appearance is None and rays.views is not None:
            codes = self.embeddings.index_select(0, rays.views)
            codes = codes + self.noise * torch.randn(codes.shape, generator=rays.generator, device=codes.device)
        else:
            codes = (self.embeddings.mean(0) if rays.appearance is None else rays.appearance).expand(len(rays), -1)
        per_ray = torch.cat([sh_encoding(rays.directions), codes], 1)
        return self.head(torch.cat([features, samples.repeat_rows(per_ray)], 1)).sigmoid()


class AppearanceModel(FieldModel):
    color: AppearanceColor

    @property
    def appearances(self) -> Tensor:
        return self.color.embeddings.detach()

    def fit_appearance(self, viewpoint: Viewpoint, photo: Tensor, counted: Tensor) -> Tensor:
        """Optimise an embedding with Adam, starting from the mean. The geometry is evaluated only once."""
        code, pixels = self.appearances.mean(0), counted.flatten().nonzero()[:, 0]
        if not len(pixels):
            return code
        order = torch.randperm(len(pixels), generator=torch.Generator().manual_seed(0), device="cpu")
        pixels = pixels[order[:_FIT_PIXELS].to(pixels.device)]
        rays, target = self.rays_of(viewpoint)[pixels], photo.flatten(1)[:, pixels].T
        with torch.no_grad():
            sampling = self.sampler(rays, self.density, torch.full_like(rays.pixel_angles, 0.5))
            alphas, features = self.density.alphas(rays, sampling.samples)
            weights = ray_weights(alphas, sampling.starts)
        first, second = code.new_zeros(2, len(code))  # Adam's moments
        lr = _FIT_LR * float(self.appearances.std(0, correction=0).mean())
        for step in range(_FIT_STEPS):
            with torch.enable_grad():
                colors = self.color(features, replace(rays, appearance=code.requires_grad_()), sampling.samples)
                rgba = ray_sums(weights, colors, sampling.starts)
                (gradient,) = torch.autograd.grad((rgba[:, :3] - rgba[:, 3:] * target).square().sum(), code)
            sparse_adam_step(code, gradient.contiguous(), first, second, lr * (1 - step / _FIT_STEPS), 0)
        return code.detach()


class TransientLoss(nn.Module):
    """This colour loss lays each photo's transient layer over the field, and weighs errors by its uncertainty."""

    def __init__(
        self, res: int, table_size: int, min_std: float, sparsity: tuple[float, float], generator: torch.Generator
    ) -> None:
        """The layer has `res` cells along a photo's diagonal.

        The `sparsity` weight rises, since the layer must first be quicker than the field, and later leave it the rest.
        """
        super().__init__()
        self.encoding = HashEncoding(4, _PATCHES * _MIN_RES, 2 * _PATCHES * res, table_size, generator)
        self.head = FusedMlp((self.encoding.width, 32, WIDTH_UNIT), 5, generator)
        self.min_std, self.sparsity, self.sparsity_weight = min_std, sparsity, sparsity[0]

    def anneal(self, fraction: float) -> None:
        self.sparsity_weight = log_lerp(*self.sparsity, fraction)

    def layer(self, pixels: PixelBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return the layer's optical depth [R], its colour [3, R], and its uncertainty [R] where it is opaque."""
        within = functional.normalize(pixels.coords, dim=0) * pixels.squared_radii.sqrt().clamp(max=1)
        patches = torch.stack([pixels.views // _PATCHES**axis % _PATCHES for axis in range(3)])
        points = (patches + 0.5 + functional.pad(within / 4, (0, 0, 0, 1))) / _PATCHES
        outputs = self.head(self.encoding(points, torch.zeros_like(pixels.mask))).T
        return functional.softplus(outputs[0] + _INIT_SHIFT), outputs[1:4].sigmoid(), outputs[4].sigmoid()

    def forward(self, rendered: Tensor, target: Tensor, pixels: PixelBatch) -> Tensor:
        """Return a Gaussian negative log likelihood plus sparsity, scaled to be the MSE where the layer is clear."""
        optical_depth, color, uncertainty = self.layer(pixels)
        alpha = 1 - (-optical_depth).exp()
        squared = (torch.lerp(rendered, color, alpha) - target).square().mean(0)
        std = 1 + alpha * uncertainty / self.min_std  # in units of min_std
        error = squared / std.square()
        penalty = std.log() + self.sparsity_weight * (optical_depth / _SPARSITY_KNEE).log1p()
        return ((error + 2 * self.min_std**2 * penalty) * pixels.mask).mean()


@dataclass(frozen=True)
class NerfW(DampedHashGridMethod):
    name = "nerf-w"
    purpose = "for photos in changing light, with things in the way (Martin-Brualla et al. 2021)"
    traits = Traits(has_own_appearance=True)
    model_class = AppearanceModel
    unused_settings = ("charbonnier_eps",)
    renamed_tensors: ClassVar[Renames] = {"color.encoding": "color.embeddings"}

    appearance_width: int = setting(16, "[1, 256]", "The length of a photo's appearance embedding.", fixed=True)
    appearance_noise: float = setting(0.05, "[0, 10]", "Noise on those embeddings in training.")
    transient_res: int = setting(48, "[2, 256]", "Cells of the transient layer along a photo's diagonal.", fixed=True)
    transient_table_size: int = setting(1 << 18, TABLE_SIZES, "Entries in a level of its hash grid.", fixed=True)
    transient_weights: tuple[float, float] = setting((0.015, 0.3), "[1e-6, 100]", "Its first and last sparsity weight.")
    beta_min: float = setting(0.06, "[1e-3, 1]", "The least uncertainty of a pixel's colour.")
    samples_per_step: int = 24_000

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        sizes = self.num_features, self.color_widths, scene.num_photos, self.appearance_width
        color = AppearanceColor(*sizes, self.appearance_noise, generator)
        grid = self.transient_res, self.transient_table_size
        loss = TransientLoss(*grid, self.beta_min, self.transient_weights, generator)
        return super().compose(scene, generator)._replace(color=color, color_loss=loss, anneal=loss.anneal)
