"""Between the kernels' table of splats and plain tensors with one splat in each row.

A scene of 3D Gaussians, and how it is drawn.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import (
    ALPHA_CHANNEL,
    BLOCK,
    INV_DEPTH_CHANNEL,
    LOG_SCALE,
    MAX_SH_TERMS,
    MEDIAN_CHANNEL,
    NORMAL_CHANNEL,
    OPACITY_LOGIT,
    POSITION,
    QUATERNION,
    ROWS,
    SH,
    Intrinsics,
)
from nvs.models.base import Color, Geometry, Model, Rendering, ScalarField, Viewpoint
from nvs.models.splats.scalar_field import SplatDensity

VACANT = -100.0  # the opacity logit of the lanes that fill up the last block; they are never seen

# The stored tensors: where each lies in a splat's rows, and its shape for one splat.
_PARTS = {
    "positions": (slice(POSITION, LOG_SCALE), (3,)),
    "log_scales": (slice(LOG_SCALE, QUATERNION), (3,)),
    "quaternions": (slice(QUATERNION, OPACITY_LOGIT), (4,)),
    "opacity_logits": (slice(OPACITY_LOGIT, SH), ()),
    "harmonics": (slice(SH, ROWS), (MAX_SH_TERMS, 3)),
}


def pack(tensors: dict[str, Tensor]) -> Tensor:
    count = len(tensors["positions"])
    rows = tensors["positions"].new_zeros(count + -count % BLOCK, ROWS, dtype=torch.float32)
    rows[count:, OPACITY_LOGIT] = VACANT
    for name, (columns, shape) in _PARTS.items():
        if tensors[name].shape != (count, *shape):
            raise ValueError(f"{name} must be {[count, *shape]}")
        rows[:count, columns] = tensors[name].reshape(count, columns.stop - columns.start)
    return rows.view(-1, BLOCK, ROWS).transpose(1, 2).contiguous()


def unpack(table: Tensor) -> dict[str, Tensor]:
    rows = table.detach().transpose(1, 2)
    present = rows[..., OPACITY_LOGIT] != VACANT
    return {name: rows[..., columns][present].view(-1, *shape) for name, (columns, shape) in _PARTS.items()}


MAX_SH_DEGREE = 3


@dataclass
class SplatModel(Model):
    table: Tensor  # see nvs.kernels.splat_layout; in the project frame
    near: float  # splats nearer to a camera than this are not drawn
    background: Color
    depth_bias: ClassVar[float] = (
        0.45  # measured on exact scenes: a splat's densest plane lies within the skin that it draws
    )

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

    def lens(self, camera: Camera) -> Intrinsics:
        return Intrinsics(camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height, self.near)

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        pose = torch.from_numpy(viewpoint.camera.pose.astype("float32")).to(self.device)
        projected = project_splats(self.table, pose, self.lens(viewpoint.camera), MAX_SH_DEGREE)
        planes = rasterize(projected, bin_splats(projected), viewpoint.background or self.background, geometry=geometry)
        alpha = planes[ALPHA_CHANNEL]
        if not geometry:
            return Rendering(planes[:3], alpha)
        normal = (pose[:3, :3] @ planes[NORMAL_CHANNEL : NORMAL_CHANNEL + 3].flatten(1)).view(3, *alpha.shape)
        normal = normal * normal.square().sum(0).clamp(min=1e-20).rsqrt()
        median, total = planes[MEDIAN_CHANNEL], planes[INV_DEPTH_CHANNEL]
        depths = torch.where(median > 0, 1 / median, 0), torch.where(total > 0, alpha / total, 0)
        return Rendering(planes[:3], alpha, Geometry(*depths, normal))
