"""Zip-NeRF (Barron et al. 2023): a hash grid that is multisampled and damped, with proposals that do not alias."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn import functional

from nvs.models.fields.encodings.sample_encoders import MultisampleEncoder
from nvs.models.fields.methods.base import FieldParts, PaperMethod
from nvs.models.fields.methods.grid_base import HashGridMethod, warp_of
from nvs.models.fields.scene_box import SceneInfo
from nvs.models.method import Traits


@dataclass(frozen=True)
class ZipNerf(PaperMethod, HashGridMethod):
    name: ClassVar[str] = "zip-nerf"
    purpose: ClassVar[str] = "a hash grid without aliasing, for pictures at several scales (Barron et al. 2023)"
    traits: ClassVar[Traits] = Traits(paper_steps=25_000, paper_hours=7)

    levels: int = 10
    finest: int = 8192
    entries: int = 1 << 21
    features: int = 256
    colour_widths: tuple[int, ...] = (256, 256, 256)
    proposals: tuple[int, ...] = (64, 64)
    proposal_entries: int = 1 << 21
    proposal_finest: int = 2048
    proposal_rest: int = 1
    samples: int = 32
    pulse: float = 0.01  # half the width of the blur, as a share of the ray's spacing
    distortion: float = 0.005
    rate: float = 0.01
    head_rate: float = 0.01
    decay: float = 0.01
    rays: int | None = 1 << 16
    rays_at_once: int = 1024

    def small(self) -> Self:
        field = replace(self, levels=8, finest=2048, entries=1 << 18, features=16, colour_widths=(64, 64))
        proposals = replace(field, proposals=(48, 24), proposal_entries=1 << 17, proposal_finest=256)
        return replace(proposals, samples=16, distortion=0.002, rays=1024)

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        reading = MultisampleEncoder(warp_of(scene.box))
        sampler = self.proposal_sampler(scene.box, generator, self._interlevel_loss)
        return self.hashed_field(reading, self.finest, sampler, self.first_density, generator)

    def _interlevel_loss(self, edges: Tensor, weights: Tensor, proposal_edges: Tensor, proposed: Tensor) -> Tensor:
        """Unlike mip-NeRF 360's, it changes smoothly as a surface moves along the ray."""
        wanted = blurred_weights(edges, weights.detach(), self.pulse, proposal_edges)
        return ((wanted - proposed).relu().square() / (proposed + 1e-5)).sum()


def blurred_weights(edges: Tensor, weights: Tensor, reach: float, new_edges: Tensor) -> Tensor:
    """The weights between `new_edges` [R, T + 1] of a histogram that is blurred by a box of `reach` either way.

    The blurred cumulative weight is the mean of the plain one over the box: a difference of that one's integral.
    """
    widths, totals = edges.diff(), functional.pad(weights.cumsum(1), (1, 0))
    integrals = functional.pad((widths * (totals[:, :-1] + weights / 2)).cumsum(1), (1, 0))
    heights = functional.pad(weights / widths.clamp(min=1e-12), (0, 1))  # nothing lies beyond the last edge

    def integral(places: Tensor) -> Tensor:
        bins = (torch.searchsorted(edges, places, right=True) - 1).clamp(min=0)
        into = (places - edges.gather(1, bins)).clamp(min=0)
        return integrals.gather(1, bins) + into * (totals.gather(1, bins) + into * heights.gather(1, bins) / 2)

    return ((integral(new_edges + reach) - integral(new_edges - reach)).diff() / (2 * reach)).clamp(min=0)
