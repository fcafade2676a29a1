"""This workload sends a small fixed scene through every splat kernel. As a program, it runs only the losses."""

from functools import partial

import torch
from torch import Tensor

from nvs.kernels import splat_layout as layout
from nvs.kernels.cpu.runtime.precompile import precompiling
from nvs.kernels.ops.exposure import apply_exposure
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.normal_consistency import normal_consistency_loss
from nvs.kernels.ops.projection import project_splats, zero_moments
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.splat_layout import BLOCK, ROWS, AdamOptions, AdamUpdate, Intrinsics, LearningRates, NormalConsistency

_BLOCKS = 4
_LENS = Intrinsics(fx=40.0, fy=44.0, cx=19.0, cy=17.0, width=41, height=30, near=0.1)
_BACKGROUND = (0.3, 0.5, 0.7)
_TWISTS, _SHUTTER = (0.5, -1.0, 0.3, 2.0, 1.0, -1.0, 0.01, 0.0, -0.01, 0.0, 0.02, 0.0), (0.01, 0.04, 2e-4)
_EXPOSURE = (0.1, -0.2, 0.05, -0.3, 0.1, 0.4, -0.1, 0.02)


def run_splat_kernels(device: torch.device, *, geometry: bool = False) -> dict[str, Tensor]:
    """Return the results of one training step, on the CPU."""
    table, pose, photo = _scene(device)
    return training_step(table, pose, _LENS, photo, geometry)


def compile_splat_kernels(device: torch.device) -> None:
    """Compile or load all that training needs. The losses are half the work, so a second process compiles those."""
    if device.type != "cpu":
        run_splat_kernels(device, geometry=True)
        return
    with precompiling(__name__):
        table, pose, photo = _scene(device)  # The other kernels come first, which gives that process its time.
        training_step(table, pose, _LENS, photo, geometry=True, with_losses=False)
        run_splat_kernels(device, geometry=True)


def run_splat_rendering(device: torch.device) -> dict[str, Tensor]:
    """Return the images with and without geometry, on the CPU."""
    table, pose, _ = _scene(device)
    projected = project_splats(table, pose, _LENS, 3)
    draw = partial(rasterize, projected, bin_splats(projected), _BACKGROUND)
    return {"image": draw().cpu(), "image with geometry": draw(geometry=True).cpu()}


def _scene(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(_BLOCKS, ROWS, BLOCK, generator=generator, device="cpu") * 0.5
    table[:, layout.LOG_SCALE : layout.QUATERNION] -= 2
    photo = torch.randint(256, (4, _LENS.height, _LENS.width), generator=generator, dtype=torch.uint8, device="cpu")
    pose = torch.eye(4, device="cpu")
    pose[2, 3] = 3
    return table.to(device), pose.to(device), photo.to(device)


def _image_losses(image: Tensor, coeffs: Tensor, lens: Intrinsics, photo: Tensor, geometry: bool) -> Tensor:
    radii = torch.linspace(0, 1, photo[0].numel(), device=image.device).view(photo[0].shape)
    color = apply_exposure(image[: layout.ALPHA_CHANNEL + 1], coeffs, radii, _BACKGROUND, 0.1 * radii)
    loss, _ = photometric_loss(color, photo, None, _BACKGROUND, 0.2)
    return loss + normal_consistency_loss(image, lens, NormalConsistency(0.1, 0.3))[1] if geometry else loss


def run_splat_losses(device: torch.device) -> None:
    image = torch.ones(layout.ALL_CHANNELS, _LENS.height, _LENS.width, device=device, requires_grad=True)
    _image_losses(image, image.new_tensor(_EXPOSURE, requires_grad=True), _LENS, _scene(device)[2], True).backward()


def training_step(
    table: Tensor, pose: Tensor, lens: Intrinsics, photo: Tensor, geometry: bool, with_losses: bool = True
) -> dict[str, Tensor]:
    """Take a step on a copy of the table, with a loss to which every channel adds. The results are on the CPU."""
    pose = pose.clone().requires_grad_()
    table = select_splats(table, torch.arange(len(table) * BLOCK, device=table.device).flip(0)).requires_grad_()
    lrs = LearningRates(*[0.01] * len(LearningRates._fields))
    moments, options = (zero_moments(table), zero_moments(table)), AdamOptions(own_axes=1.0)
    update = AdamUpdate(*moments, lrs, 1e-4 / photo[0].numel(), options)
    densify_stats = table.new_zeros(len(table) * BLOCK, layout.DENSIFY_STATS)
    coeffs = table.new_tensor(_EXPOSURE, requires_grad=True)
    twists = [each * _LENS.fx / lens.fx for each in _TWISTS]  # They move any image by as many pixels.
    motion = table.new_tensor([*twists, *_SHUTTER], requires_grad=True) if geometry else None  # Both ways are tried.
    before = table.detach().clone()

    with torch.enable_grad():
        projected = project_splats(table, pose, lens, 3, update, motion=motion)
        image = rasterize(projected, bin_splats(projected), _BACKGROUND, geometry=geometry, densify_stats=densify_stats)
        loss = _image_losses(image, coeffs, lens, photo, geometry) if with_losses else coeffs.sum()
        (loss + 0.02 * image[layout.ALPHA_CHANNEL :].square().mean()).backward()
    assert pose.grad is not None and coeffs.grad is not None
    results = {
        "image": image,
        "loss": loss,
        "gradient": update.exp_avg,
        "pose gradient": pose.grad,
        "exposure gradient": coeffs.grad,
        "densification statistics": densify_stats,
        "step": table.detach() - before,
    }
    if motion is not None and motion.grad is not None:
        results["motion gradient"] = motion.grad
    return {name: values.detach().cpu() for name, values in results.items()}


if __name__ == "__main__":
    run_splat_losses(torch.device("cpu"))
