"""A scene of 3D Gaussians, and how it is drawn."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.kernels.binning import bin_splats
from nvs.kernels.projection import project_splats
from nvs.kernels.rasteriser import rasterise
from nvs.kernels.splat_layout import ALPHA_PLANE, MEDIAN_PLANE, NEARNESS_PLANE, NORMAL_PLANE, Lens
from nvs.models.interface import Colour, Geometry, Rendering, ScalarField, Viewpoint
from nvs.models.splats.density import SplatDensity
from nvs.models.splats.table import pack, unpack

MAX_DEGREE = 3


@dataclass
class SplatModel:
    table: Tensor  # see nvs.kernels.splat_layout; in the project frame
    near: float  # splats nearer to a camera than this are not drawn
    background: Colour
    sunk: ClassVar[float] = 0.45  # measured on exact scenes: a splat's densest plane lies within the skin that it draws

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "SplatModel":
        red, green, blue = tensors["background"].tolist()
        return cls(pack(tensors), tensors["near"].item(), (red, green, blue))

    def tensors(self) -> dict[str, Tensor]:
        return unpack(self.table) | self.scene_tensors()

    def scene_tensors(self) -> dict[str, Tensor]:
        values = {"near": self.near, "background": self.background}
        return {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in values.items()}

    @property
    def device(self) -> torch.device:
        return self.table.device

    def scalar_field(self) -> ScalarField:
        return SplatDensity(unpack(self.table))

    def lens(self, camera: Camera) -> Lens:
        return Lens(camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height, self.near)

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        pose = torch.from_numpy(viewpoint.camera.pose.astype("float32")).to(self.device)
        projected = project_splats(self.table, pose, self.lens(viewpoint.camera), MAX_DEGREE)
        planes = rasterise(projected, bin_splats(projected), viewpoint.background or self.background, geometry=geometry)
        alpha = planes[ALPHA_PLANE]
        if not geometry:
            return Rendering(planes[:3], alpha)
        normal = (pose[:3, :3] @ planes[NORMAL_PLANE : NORMAL_PLANE + 3].flatten(1)).view(3, *alpha.shape)
        normal = normal * normal.square().sum(0).clamp(min=1e-20).rsqrt()
        median, total = planes[MEDIAN_PLANE], planes[NEARNESS_PLANE]
        depths = torch.where(median > 0, 1 / median, 0), torch.where(total > 0, alpha / total, 0)
        return Rendering(planes[:3], alpha, Geometry(*depths, normal))
