"""These are the training settings that all fields share, and the schedules that follow from them."""

from dataclasses import dataclass

import torch
from torch import nn

from nvs.models.method import Batch, Step
from nvs.models.optimizer import ParamGroup
from nvs.models.settings import Settings, setting

MIN_RAYS, MAX_RAYS = 256, 1 << 17  # in a step
_GPU_SAMPLES_SCALE = 4  # with fewer samples, a GPU would wait for its host


@dataclass(frozen=True)
class FieldConfig(Settings):
    """Every point in time is a fraction of the budget."""

    lr: float = setting(0.02, "[0, 1]", "The learning rate of the grids, or of the networks if there are no grids.")
    warmup_steps: int = setting(20, "[1, 1e6]", "Steps over which the learning rates rise.")
    lr_decay_from: float = setting(0.4, "[0, 1)", "The budget fraction from which the learning rates fall linearly.")
    num_rays: int | None = setting(None, f"[{MIN_RAYS}, {MAX_RAYS}]", "Rays in a step; if none, see samples_per_step.")
    samples_per_step: int = setting(1 << 16, "[1024, 1e8]", "Samples in a first step on a CPU; a GPU takes four times.")
    samples_double_after: int = setting(1500, "[1, 1e9]", "Steps until those have doubled. They stop at four times.")
    init_blur: float = setting(4.0, "[0.1, 64]", "The first factor on pixel footprints, for coarse-to-fine training.")
    blur_until: float = setting(0.15, "(0, 1]", "The budget fraction by which that factor has reached 1.")
    pose_blur_scale: float = setting(2.0, "[0.5, 8]", "A factor on init_blur and blur_until while poses are refined.")
    multiscale_shares: tuple[float, float, float] = setting(
        (0.05, 0.02, 0.01), "[0, 0.3]", "Shares of rays whose target is the mean of 2x2, 4x4 and 8x8 pixels."
    )
    charbonnier_eps: float = setting(0.5, "[1e-5, 10]", "The colour loss is squared below this, and linear above.")
    depth_weight: float = setting(0.03, "[0, 10]", "The weight of the depth loss at the sparse points.")
    depth_until: float = setting(0.5, "(0, 1]", "The budget fraction by which the depth loss has faded out.")
    dense_depth: bool = setting(False, None, "Whether the depth loss also uses points from plane sweeping.")
    normal_weight: float = setting(0.0, "[0, 10]", "The weight of the depth-normal consistency loss.")
    ncc_weight: float = setting(0.0, "[0, 10]", "The weight of the multi-view NCC loss.")
    geometry_loss_from: float = setting(0.15, "[0, 1)", "The budget fraction from which those two losses apply.")
    box_share: float = setting(0.8, "(0, 1]", "The share of sparse points inside an unbounded scene's box.", fixed=True)
    near_scale: float = setting(0.5, "[0, 1]", "The near plane, over the distance to the nearest points.", fixed=True)
    chunk_size: int = setting(1 << 13, "[64, 1048576]", "Rays that a CPU renders at a time; a GPU takes eight times.")

    def param_groups(self, model: nn.Module) -> list[ParamGroup]:
        return [ParamGroup([name for name, _ in model.named_parameters()], self.lr)]

    def lr_scale(self, batch: Batch) -> float:
        decayed = max(0.0, batch.first.fraction - self.lr_decay_from) / (1 - self.lr_decay_from)
        return min(1.0, (batch.number + 1) / self.warmup_steps) * (1 - 0.98 * decayed)

    def blur(self, step: Step) -> float:
        """Return the factor on footprints, which lets the coarse levels settle first. Poses need that for longer."""
        scale = 1.0 if step.poses is None else self.pose_blur_scale
        return (scale * self.init_blur) ** max(0.0, 1 - step.fraction / (scale * self.blur_until))

    def rays_after(self, step: Step, samples_per_ray: float, device: torch.device) -> float:
        """Return the next step's number of rays. Steps grow with the root of their number, as large ones waste less."""
        samples = self.samples_per_step * min(4.0, (1 + 3 * step.number / self.samples_double_after) ** 0.5)
        return self.num_rays or samples * (1 if device.type == "cpu" else _GPU_SAMPLES_SCALE) / samples_per_ray


def log_lerp(first: float, last: float, fraction: float) -> float:
    """Interpolate geometrically."""
    return first * (last / first) ** fraction
