"""Models that stand in front of another, to change or note what it draws."""

from dataclasses import dataclass, field, replace
from statistics import fmean

import torch
from torch import Tensor

from nvs.models.interface import Model, Rendering, Viewpoint


@dataclass(frozen=True)
class Wrapper:
    model: Model

    @property
    def device(self) -> torch.device:
        return self.model.device

    def tensors(self) -> dict[str, Tensor]:
        return self.model.tensors()


@dataclass(frozen=True)
class InAppearance(Wrapper):
    appearance: Tensor

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        return self.model.render(replace(viewpoint, appearance=self.appearance), geometry=geometry)


@dataclass(frozen=True)
class HoleCount:
    """Of the pictures that are drawn through it."""

    shares: list[float] = field(default_factory=list)

    def watching(self, model: Model) -> Model:
        return _Counted(model, self.shares)

    @property
    def mean(self) -> float | None:
        """The share of a picture that is holes. None for a model that cannot tell."""
        return fmean(self.shares) if self.shares else None


@dataclass(frozen=True)
class _Counted(Wrapper):
    shares: list[float]

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        rendering = self.model.render(viewpoint, geometry=geometry)
        if rendering.holes is not None:
            self.shares.append(float(rendering.holes.float().mean()))
        return rendering
