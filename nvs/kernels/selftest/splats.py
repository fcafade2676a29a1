"""A small fixed scene sent through every splat kernel: it compiles them, and lets two devices be compared."""

import torch
from torch import Tensor

from nvs.kernels.ops.exposure import apply_exposure
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.normal_consistency import normal_consistency_loss
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.splat_layout import (
    ALPHA_CHANNEL,
    BLOCK,
    DENSIFY_STATS,
    LOG_SCALE,
    QUATERNION,
    ROWS,
    AdamUpdate,
    Intrinsics,
    LearningRates,
    NormalConsistency,
)

_BLOCKS = 4
_LENS = Intrinsics(fx=40.0, fy=44.0, cx=19.0, cy=17.0, width=41, height=30, near=0.1)
_BACKGROUND = (0.3, 0.5, 0.7)
_LOOK = (0.1, -0.2, 0.05, -0.3, 0.1)
# Of the summed size of a result. Rounding accounts for about 1e-5, and a pixel that falls on the other side of a
# threshold for up to 1e-3.
_TOLERANCE = 5e-3


def run_splat_kernels(device: torch.device, *, geometry: bool = False) -> dict[str, Tensor]:
    """The results of one training step, on the CPU whatever the device."""
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(_BLOCKS, ROWS, BLOCK, generator=generator, device="cpu") * 0.5
    table[:, LOG_SCALE:QUATERNION] -= 2
    photo = torch.randint(256, (4, _LENS.height, _LENS.width), generator=generator, dtype=torch.uint8, device="cpu")
    pose = torch.eye(4, device="cpu")
    pose[2, 3] = 3
    return training_step(table.to(device), pose.to(device), _LENS, photo.to(device), geometry)


def training_step(table: Tensor, pose: Tensor, lens: Intrinsics, photo: Tensor, geometry: bool) -> dict[str, Tensor]:
    """Take a step on a copy of the table, with a loss to which every plane adds. The results are on the CPU."""
    pose = pose.clone().requires_grad_()
    table = select_splats(table, torch.arange(len(table) * BLOCK, device=table.device).flip(0)).requires_grad_()
    update = AdamUpdate(
        torch.zeros_like(table), torch.zeros_like(table), LearningRates(*[0.01] * len(LearningRates._fields))
    )
    densify_stats = table.new_zeros(len(table) * BLOCK, DENSIFY_STATS)
    look = table.new_tensor(_LOOK, requires_grad=True)
    radii = torch.linspace(0, 1, photo[0].numel(), device=table.device).view(photo[0].shape)
    before = table.detach().clone()

    with torch.enable_grad():
        projected = project_splats(table, pose, lens, 3, update)
        planes = rasterize(
            projected, bin_splats(projected), _BACKGROUND, geometry=geometry, densify_stats=densify_stats
        )
        color = apply_exposure(planes[: ALPHA_CHANNEL + 1], look, radii, _BACKGROUND)
        loss, _ = photometric_loss(color, photo, None, _BACKGROUND, 0.2)
        if geometry:
            loss = loss + normal_consistency_loss(planes, lens, NormalConsistency(0.1, 0.3))[1]
        (loss + 0.02 * planes[ALPHA_CHANNEL:].square().mean()).backward()
    assert pose.grad is not None and look.grad is not None
    results = {
        "picture": planes,
        "loss": loss,
        "gradient": update.first,
        "pose gradient": pose.grad,
        "exposure gradient": look.grad,
        "usage": densify_stats,
        "step": table.detach() - before,
    }
    return {name: values.detach().cpu() for name, values in results.items()}


def relative_errors(results: dict[str, Tensor], reference: dict[str, Tensor]) -> dict[str, float]:
    """Of each result from its reference, as a share of the reference's summed size."""
    return {name: ((results[name] - truth).abs().sum() / truth.abs().sum()).item() for name, truth in reference.items()}


def disagreement(results: dict[str, Tensor], reference: dict[str, Tensor]) -> str | None:
    """The first result that is further from the reference than rounding explains, in words."""
    for name, truth in reference.items():
        if results[name].shape != truth.shape:
            return f"the {name} has another size"
    for name, difference in relative_errors(results, reference).items():
        if not difference <= _TOLERANCE:  # so that NaN fails
            return f"the {name} differs by {difference:.1%}"
    return None
