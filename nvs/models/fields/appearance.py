"""Colour in each photo's own light, from a learned code for each. (Martin-Brualla et al. 2021)"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.compositing import ray_sums, ray_weights
from nvs.models.base import Viewpoint
from nvs.models.fields.encodings.positional import DIRECTION_WIDTH, direction_harmonics
from nvs.models.fields.model import FieldModel
from nvs.models.fields.networks import small_head
from nvs.models.rays import Rays, RaySamples

_FITTED_PIXELS, _FITTING_STEPS, _FITTING_RATE = 1024, 60, 0.3  # the last is in the spread of the photos' codes


class LitColour(nn.Module):
    """A network of the features, the ray's direction and an appearance. The shape knows nothing of the last."""

    def __init__(
        self, features: int, hidden: tuple[int, ...], photos: int, width: int, noise: float, generator: torch.Generator
    ) -> None:
        """`noise` on the codes, in training, makes those between the photos' own look right too."""
        super().__init__()
        self.head, self.noise = small_head(features + DIRECTION_WIDTH + width, hidden, 3, generator), noise
        self.encoding = nn.Parameter(torch.zeros(photos, width, device="cpu"))

    def forward(self, features: Tensor, rays: Rays, samples: RaySamples) -> Tensor:
        if rays.appearance is None and rays.views is not None:
            codes = self.encoding.index_select(0, rays.views)
            codes = codes + self.noise * torch.randn(codes.shape, generator=rays.dice, device=codes.device)
        else:
            codes = (self.encoding.mean(0) if rays.appearance is None else rays.appearance).expand(len(rays), -1)
        of_rays = torch.cat([direction_harmonics(rays.directions), codes], 1)
        return self.head(torch.cat([features, samples.rows(of_rays)], 1)).sigmoid()


class RelightableField(FieldModel):
    colour: LitColour

    @property
    def appearances(self) -> Tensor:
        return self.colour.encoding.detach()

    def fit_appearance(self, viewpoint: Viewpoint, photo: Tensor, counted: Tensor) -> Tensor:
        """From the mean, by Adam. The shape is traced only once."""
        code, places = self.appearances.mean(0), counted.flatten().nonzero()[:, 0]
        if not len(places):
            return code
        order = torch.randperm(len(places), generator=torch.Generator().manual_seed(0), device="cpu")
        places = places[order[:_FITTED_PIXELS].to(places.device)]
        rays, wanted = self.rays_of(viewpoint)[places], photo.flatten(1)[:, places].T
        with torch.no_grad():
            sampling = self.sampler(rays, self.density, torch.full_like(rays.pixel_angles, 0.5))
            alphas, features = self.density.alphas(rays, sampling.samples)
            weights = ray_weights(alphas, sampling.starts)
        first, second = code.new_zeros(2, len(code))
        rate = _FITTING_RATE * float(self.appearances.std(0, correction=0).mean())
        for step in range(_FITTING_STEPS):
            with torch.enable_grad():
                colours = self.colour(features, replace(rays, appearance=code.requires_grad_()), sampling.samples)
                sums = ray_sums(weights, colours, sampling.starts)
                (gradient,) = torch.autograd.grad((sums[:, :3] - sums[:, 3:] * wanted).square().sum(), code)
            sparse_adam_step(code, gradient.contiguous(), first, second, rate * (1 - step / _FITTING_STEPS), 0)
        return code.detach()
