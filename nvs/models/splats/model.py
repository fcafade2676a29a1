"""`SplatModel` is a scene of 3D Gaussians (Kerbl et al. 2023), held in the kernels' blocked table and drawn by them."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from nvs.geometry.camera import Camera
from nvs.geometry.selection import Selection
from nvs.kernels import splat_layout as layout
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.splat_layout import BLOCK, LOG_SCALE, OPACITY_LOGIT, POSITION, QUATERNION, ROWS, SH, Intrinsics
from nvs.models.base import Color, Geometry, Model, Rendering, ScalarField, Viewpoint, selected
from nvs.models.splats.scalar_field import SplatDensity
from nvs.models.splats.sky_dome import SkyDome

MAX_SH_DEGREE = 3
PADDING_LOGIT = -100.0  # the opacity logit of the lanes that fill up the table's last block; they are never drawn

# For each stored tensor, this gives its rows in the table and its shape for one splat.
_PARAMETERS = {
    "positions": (slice(POSITION, LOG_SCALE), (3,)),
    "log_scales": (slice(LOG_SCALE, QUATERNION), (3,)),
    "quaternions": (slice(QUATERNION, OPACITY_LOGIT), (4,)),
    "opacity_logits": (slice(OPACITY_LOGIT, SH), ()),
    "harmonics": (slice(SH, ROWS), (layout.MAX_SH_TERMS, 3)),
}


@dataclass
class SplatModel(Model):
    table: Tensor  # see nvs.kernels.splat_layout; in the project frame
    near: float  # splats nearer to a camera than this are not drawn
    background: Color
    sky: SkyDome | None = None
    depth_bias: ClassVar[float] = 0.45  # measured on exact scenes: a splat's densest plane lies under its visible edge

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], table: Tensor | None = None) -> "SplatModel":
        """The splats come from the `tensors` too, unless they are given as a `table`."""
        red, green, blue = tensors["background"].tolist()
        sky = SkyDome(*tensors["sky"].tolist()) if "sky" in tensors else None
        return cls(pack(tensors) if table is None else table, tensors["near"].item(), (red, green, blue), sky)

    def tensors(self) -> dict[str, Tensor]:
        return unpack(self.table) | self.scene_tensors()

    def scene_tensors(self) -> dict[str, Tensor]:
        values = {"near": self.near, "background": self.background} | ({} if self.sky is None else {"sky": self.sky})
        return {name: torch.tensor(value, dtype=torch.float64, device="cpu") for name, value in values.items()}

    @property
    def device(self) -> torch.device:
        return self.table.device

    def _restricted_to(self, selection: Selection) -> "SplatModel":
        """A splat is kept or dropped whole, by its centre, as in an exported file."""
        table = self.table.detach().clone()
        dropped = ~selected(selection, table[:, POSITION:LOG_SCALE].transpose(0, 1))
        table[:, OPACITY_LOGIT].masked_fill_(dropped, PADDING_LOGIT)
        return replace(self, table=table)

    def scalar_field(self) -> ScalarField:
        tensors = unpack(self.table)
        if self.sky is not None:
            near = ~self.sky.contains(tensors["positions"])
            tensors = {name: values[near] for name, values in tensors.items()}
        return SplatDensity(tensors)

    def intrinsics(self, camera: Camera) -> Intrinsics:
        return Intrinsics(camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height, self.near)

    @torch.no_grad()
    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        pose = torch.from_numpy(viewpoint.camera.pose.astype("float32")).to(self.device)
        motion = None if viewpoint.motion is None else pose.new_tensor(viewpoint.motion)
        projected = project_splats(self.table, pose, self.intrinsics(viewpoint.camera), MAX_SH_DEGREE, motion=motion)
        if geometry and self.sky is not None:  # The dome adds nothing to the sums of inverse depth and of normals.
            far = self.sky.contains(self.table[:, POSITION:LOG_SCALE]).flatten()
            projected.records[far, layout.INV_DISTANCE : layout.NORMAL + 3] = 0
        image = rasterize(projected, bin_splats(projected), viewpoint.background or self.background, geometry=geometry)
        alpha = image[layout.ALPHA_CHANNEL]
        if not geometry:
            return Rendering(image[:3], alpha)
        normal = (pose[:3, :3] @ image.narrow(0, layout.NORMAL_CHANNEL, 3).flatten(1)).view(3, *alpha.shape)
        normal = normal * normal.square().sum(0).clamp(min=1e-20).rsqrt()
        median, total = image[layout.MEDIAN_CHANNEL], image[layout.INV_DEPTH_CHANNEL]  # both are inverse depths
        if self.sky is not None:  # A pixel shows the sky if its median splat does, whatever haze lies in front.
            surface = (median != 0) | (alpha < 0.5)
            total, normal = total * surface, normal * surface
        depths = torch.where(median > 0, 1 / median, 0), torch.where(total > 0, alpha / total, 0)
        return Rendering(image[:3], alpha, Geometry(*depths, normal))


def pack(tensors: dict[str, Tensor]) -> Tensor:
    """Return the table [blocks, ROWS, BLOCK] of `tensors` that have one splat in each row."""
    count = len(tensors["positions"])
    rows = tensors["positions"].new_zeros(count + -count % BLOCK, ROWS, dtype=torch.float32)
    rows[count:, OPACITY_LOGIT] = PADDING_LOGIT
    for name, (columns, shape) in _PARAMETERS.items():
        if tensors[name].shape != (count, *shape):
            raise ValueError(f"{name} must be {[count, *shape]}")
        rows[:count, columns] = tensors[name].reshape(count, columns.stop - columns.start)
    return rows.view(-1, BLOCK, ROWS).transpose(1, 2).contiguous()


def unpack(table: Tensor) -> dict[str, Tensor]:
    rows = table.detach().transpose(1, 2)
    present = rows[..., OPACITY_LOGIT] != PADDING_LOGIT
    return {name: rows[..., columns][present].view(-1, *shape) for name, (columns, shape) in _PARAMETERS.items()}
