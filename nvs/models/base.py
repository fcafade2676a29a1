"""What the rest of nvs knows of a radiance field. Pictures in torch are planar: [channels, height, width].

Models that stand in front of another, to change or note what it draws.
"""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from nvs.geometry.camera import Camera

Color = tuple[float, float, float]
WHITE: Color = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Viewpoint:
    camera: Camera
    time: float | None = None
    background: Color | None = None  # None: the model's own, which is white for captures with alpha
    appearance: Tensor | None = None  # [C], for a `Relightable` model; None: the mean of its photos'


@dataclass(frozen=True)
class Geometry:
    depth: Tensor  # [H, W] along the optical axis, where the ray's opacity passes one half; 0 if it never does
    mean_depth: Tensor  # [H, W] a mean by opacity, plain or harmonic; 0 where nothing was hit
    normal: Tensor  # [3, H, W] unit, in the project frame, facing the camera; 0 where nothing was hit


@dataclass(frozen=True)
class Rendering:
    color: Tensor  # [3, H, W] sRGB over the background; 1 is white, and values are not clipped
    alpha: Tensor  # [H, W]
    geometry: Geometry | None = None
    holes: Tensor | None = None  # bool [H, W]: where it knows nothing, if the model can tell that from empty space


class Model(Protocol):
    @property
    def device(self) -> torch.device: ...

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        """Draw the scene, without gradients. Depth and normals cost extra, so they come only when asked for."""
        ...

    def tensors(self) -> dict[str, Tensor]:
        """What model.safetensors holds."""
        ...


class ScalarField(Protocol):
    """A function of position that is greater inside things than outside, so that a level of it is a surface."""

    @property
    def level(self) -> float | None:
        """Where the surface is, if the field fixes that. None for a density, whose scale differs from fit to fit."""
        ...

    def values(self, points: Tensor, spacing: float) -> Tensor:
        """[N], without gradients, at float32 `points` [N, 3] of the project frame that lie about `spacing` apart.

        A density is per unit of the project's length.
        """
        ...


@runtime_checkable
class Volumetric(Protocol):
    """A model that marching cubes can mesh."""

    def scalar_field(self) -> ScalarField: ...


@runtime_checkable
class Relightable(Protocol):
    """A model of one shape in each training photo's own light. Any blend of appearances is one too."""

    @property
    def appearances(self) -> Tensor:
        """[photos, C]"""
        ...

    def fit_appearance(self, viewpoint: Viewpoint, photo: Tensor, counted: Tensor) -> Tensor:
        """[C]: the one that best matches the `counted` [H, W] pixels of a `photo` [3, H, W] of solid things."""
        ...


@runtime_checkable
class Moving(Protocol):
    """A model that changes with a viewpoint's time. Without one, it shows its first."""

    @property
    def time_range(self) -> tuple[float, float]:
        """Its first and last time. Outside those, it stands still."""
        ...

    def at_time(self, time: float | None) -> Model: ...


@runtime_checkable
class Sunken(Protocol):
    """A model whose depth typically lies behind the true surface. Meshing makes up for it."""

    @property
    def depth_bias(self) -> float:
        """By how much, in footprints of the photos' pixels."""
        ...


@dataclass(frozen=True)
class ModelWrapper:
    model: Model

    @property
    def device(self) -> torch.device:
        return self.model.device

    def tensors(self) -> dict[str, Tensor]:
        return self.model.tensors()


@dataclass(frozen=True)
class WithAppearance(ModelWrapper):
    appearance: Tensor

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        return self.model.render(replace(viewpoint, appearance=self.appearance), geometry=geometry)


@dataclass(frozen=True)
class HoleCounter:
    """Of the pictures that are drawn through it."""

    shares: list[float] = field(default_factory=list)

    def watching(self, model: Model) -> Model:
        return _Counted(model, self.shares)

    @property
    def mean(self) -> float | None:
        """The share of a picture that is holes. None for a model that cannot tell."""
        return fmean(self.shares) if self.shares else None


@dataclass(frozen=True)
class _Counted(ModelWrapper):
    shares: list[float]

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        rendering = self.model.render(viewpoint, geometry=geometry)
        if rendering.holes is not None:
            self.shares.append(float(rendering.holes.float().mean()))
        return rendering
