"""`Model` is the base class of every scene model, and all that rendering, scoring, meshing and the viewer know of one.

Images in torch are channels first: [channels, height, width].
"""

from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.selection import Selection

Color = tuple[float, float, float]
WHITE: Color = (1.0, 1.0, 1.0)


@dataclass(frozen=True)
class Viewpoint:
    camera: Camera
    time: float | None = None  # for a dynamic model; None shows its first time
    background: Color | None = None  # None takes the model's own, which is white for captures with alpha
    appearance: Tensor | None = None  # [C], for a model with appearance embeddings; None takes their mean
    motion: np.ndarray | None = None  # of a video's frame (nvs.geometry.shutter), for a model that was trained with it
    focus: float | None = None  # for a light field, the depth of the focal plane; None takes the model's own
    aperture: float | None = None  # for a light field, as a share of its camera plane's longer side; likewise


@dataclass(frozen=True)
class Focusing:
    """These are a light field's own focus and aperture, and the depths between which its scene lies."""

    focus: float
    aperture: float
    near: float
    far: float


@dataclass(frozen=True)
class Geometry:
    """All of it is 0 where a pixel shows the sky, or whatever else a model puts at infinity. Alpha is 1 there."""

    depth: Tensor  # [H, W] median depth along the optical axis; 0 if the ray's opacity never passes one half
    mean_depth: Tensor  # [H, W] weighted by opacity, as a plain or a harmonic mean; 0 where nothing was hit
    normal: Tensor  # [3, H, W] unit, in the project frame, facing the camera; 0 where nothing was hit


@dataclass(frozen=True)
class Rendering:
    color: Tensor  # [3, H, W] sRGB over the background; 1 is white, and values are not clipped
    alpha: Tensor  # [H, W]
    geometry: Geometry | None = None
    holes: Tensor | None = None  # bool [H, W]: where the model has no data, if it can tell that from empty space


class ScalarField(Protocol):
    """A density or a negated signed distance: it is greater inside objects, so that a level set is their surface."""

    @property
    def level(self) -> float | None:
        """The value at the surface. It is None for a density, whose scale differs from run to run."""

    def values(self, points: Tensor, spacing: float) -> Tensor:
        """Return the values [N] at float32 `points` [N, 3] of the project frame, which lie about `spacing` apart.

        They have no gradients. A density is per unit of the project's length.
        """


class Model:
    """A subclass gives `device`, `render`, `tensors` and `_restricted_to`. The other members are optional."""

    # How far the rendered depth typically lies behind the true surface, in pixel footprints. Meshing subtracts it.
    depth_bias: ClassVar[float] = 0.0

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        """Draw the scene, without gradients. Depth and normals cost extra, so they come only when asked for."""
        raise NotImplementedError

    @property
    def has_geometry(self) -> bool:
        """If not, `render` refuses to give depth and normals, and camera paths are planned without them."""
        return True

    def tensors(self) -> dict[str, Tensor]:
        """Return what model.safetensors holds."""
        raise NotImplementedError

    def restricted_to(self, selection: Selection) -> "Model":
        """Return a model that renders only what is selected, and shows what the rest had hidden. This one is unchanged.

        It replaces any earlier restriction of a field or an MPI, so call it on the model as it was loaded.
        """
        return self._restricted_to(selection) if selection else self

    def _restricted_to(self, selection: Selection) -> "Model":
        raise NotImplementedError

    def scalar_field(self) -> ScalarField | None:
        """Return the field that marching cubes can mesh, if there is one."""
        return None

    @property
    def time_range(self) -> tuple[float, float] | None:
        """The first and last time of a dynamic scene, outside which it stands still. It is None for a static one."""
        return None

    def at_time(self, time: float | None) -> "Model":
        """Return a model that shows this `time`, or the first, whatever a viewpoint asks. It keeps `time_range`."""
        return self

    @property
    def focusing(self) -> Focusing | None:
        """It is None unless the model heeds a viewpoint's focus and aperture."""
        return None

    @property
    def appearances(self) -> Tensor | None:
        """The training photos' appearance embeddings [photos, C], if there are any. A blend of them is valid too."""
        return None

    def fit_appearance(self, viewpoint: Viewpoint, photo: Tensor, counted: Tensor) -> Tensor:
        """Return the embedding [C] that best matches the `counted` [H, W] pixels of an opaque `photo` [3, H, W]."""
        raise NotImplementedError("this model has no appearance embeddings")


def selected(selection: Selection, points: Tensor) -> Tensor:
    """Return whether [...] the selection keeps `points` [3, ...] of the project frame. They are tested on the CPU."""
    return torch.from_numpy(selection.contains(points.movedim(0, -1).cpu().numpy())).to(points.device)


@dataclass(eq=False)
class ModelWrapper(Model):
    """A subclass changes or observes what another model renders. It offers none of that model's optional parts."""

    model: Model

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def has_geometry(self) -> bool:
        return self.model.has_geometry

    def tensors(self) -> dict[str, Tensor]:
        return self.model.tensors()


@dataclass(eq=False)
class WithAppearance(ModelWrapper):
    appearance: Tensor

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        return self.model.render(replace(viewpoint, appearance=self.appearance), geometry=geometry)


@dataclass(eq=False)
class WithMotion(ModelWrapper):
    motion: np.ndarray

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        return self.model.render(replace(viewpoint, motion=self.motion), geometry=geometry)


@dataclass(frozen=True)
class HoleCounter:
    """Records the share of holes in each image that the models from `watching` render."""

    shares: list[float] = field(default_factory=list)

    def watching(self, model: Model) -> Model:
        return _CountingHoles(model, self.shares)

    @property
    def mean(self) -> float | None:
        """It is None for a model that cannot tell holes from empty space."""
        return fmean(self.shares) if self.shares else None


@dataclass(eq=False)
class _CountingHoles(ModelWrapper):
    shares: list[float]

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        rendering = self.model.render(viewpoint, geometry=geometry)
        if rendering.holes is not None:
            self.shares.append(float(rendering.holes.float().mean()))
        return rendering
