"""These are the hyperparameters of splat training, the schedules that follow from them, and the cap on splats."""

import math
from dataclasses import dataclass
from typing import ClassVar

from nvs.geometry.camera import Camera
from nvs.kernels.splat_layout import MOMENT_ROWS, ROWS, AdamOptions, LearningRates, NormalConsistency
from nvs.models.base import Model
from nvs.models.method import Step, TrainingSet
from nvs.models.settings import Renames, Settings, setting
from nvs.models.splats.model import MAX_SH_DEGREE
from nvs.resources import free_memory

MIN_SPLATS = 1000  # fewer would save no memory worth having
_BYTES_PER_SPLAT, _BYTES_PER_PIXEL = 1400, 200  # at the peak; docs/scaling.md has the sums
_SH_MOMENT_BYTES = 2 * 4 * (ROWS - MOMENT_ROWS)
_MEMORY_SHARE = 0.8  # of what is free
_MIN_OVERDRAW_SHARE, _MIN_CAP_SHARE = 0.1, 0.68  # what the longest runs keep of each
_DETAIL_PER_STEP = 10_000  # A timed run with this much detail for each of its steps has the whole overdraw penalty.
_FINAL_PIXELS = 3  # times as many pixels in a step, once the learning rates fall
_LONG_RUN_PIXELS = 3  # and so many times again, at most, in a run of many epochs
_EXACT_FROM = 0.9  # The end of a run draws whole splats, as every later render does.
_MIN_STEP_PIXELS = 30_000  # with fewer, a step's fixed costs would outweigh them
_FEW_PHOTOS = 12
# In runs of so many epochs, a model begins to learn its photos by heart, and is sure to.
_OVERFITTING_EPOCHS, _FEW_PHOTO_OVERFITTING_EPOCHS = (250, 550), (40, 100)
_MAX_SPLATS_PER_STEP = 450  # A run of very few steps cannot fit many splats.
_SHORT_RUN = 1000  # steps; the learning rates suit this, so they are far larger than the paper's for 30,000


@dataclass(frozen=True)
class SplatConfig(Settings):
    """A setting that ends in `_from` or `_until` is a fraction of the budget."""

    ssim_weight: float = setting(0.2, "[0, 1]", "The share of D-SSIM in the photometric loss. The rest is L1.")
    overdraw_weight: float = setting(7e-5, "[0, 1]", "The loss for each splat on a pixel; long runs have less.")
    tail_cutoff: float = setting(0.04, "[0, 0.5]", "Steps may skip splats' tails below this alpha; less in long runs.")
    mask_transients: bool = setting(True, None, "Whether passers-by and moving shadows are found and left out.")
    camera_motion: bool = setting(True, None, "Whether a video's rolling shutter and motion blur are modelled.")

    means_lr: float = setting(0.28, "[0, 10]", "Positions' learning rate, times camera distance / sqrt(splats).")
    scales_lr: float = setting(0.09, "[0, 1]", "The learning rate of the log scales.")
    quats_lr: float = setting(0.025, "[0, 1]", "The learning rate of the quaternions.")
    opacities_lr: float = setting(0.15, "[0, 1]", "The learning rate of the opacity logits.")
    sh_dc_lr: float = setting(0.012, "[0, 1]", "The learning rate of the base color, SH degree 0.")
    sh_rest_lr: float = setting(1.5e-3, "[0, 1]", "The learning rate of the higher SH degrees.")
    sh_rest_moments: bool = setting(False, None, "Whether those have Adam moments of their own, which is slower.")
    beta1: float = setting(0.8, "[0, 1)", "The decay of Adam's first moment.")
    beta2: float = setting(0.8, "[0, 1)", "The decay of its second moment. Keep it at beta1 or more.")
    means_in_own_axes: bool = setting(True, None, "Whether positions step along the splat's axes, or the world's.")
    lr_steps_exponent: float = setting(0.25, "[0, 2]", "Longer runs scale all but sh_dc_lr by (1000/steps)^this.")
    means_lr_decay: float = setting(0.03, "(0, 1]", "The share of means_lr that is left at the end of the run.")
    lr_decay_from: float = setting(0.8, "[0, 1)", "When the other learning rates start to fall.")
    lr_decay: float = setting(0.03, "[0, 1]", "The share of those that is left at the end of the run.")

    quarter_resolution_until: float = setting(0.06, "[0, 1]", "Until when photos are at a quarter size.", fixed=True)
    half_resolution_until: float = setting(0.35, "[0, 1]", "Until when photos are at half size or less.", fixed=True)
    pixels_per_splat: float = setting(0.5, "[0.01, 1e6]", "A step's pixels, over the splats; it sets their stride.")
    full_sh_from: float = setting(0.2, "[1e-6, 1]", "When the SH degree has risen from 0 to 3.", fixed=True)

    cap_scale: float = setting(1.55, "[0.01, 100]", "The cap on splats, over sqrt(the capture's detail x steps).")
    splats_per_detail: float = setting(0.035, "[0, 10]", "Under --steps or on a GPU, the least cap for the detail.")
    min_detail: float = setting(0.03, "[0.001, 10]", "The least detail that a pixel counts for, as in dark photos.")
    max_splats: int | None = setting(None, "[16, 1e8]", "The cap on splats, in place of cap_scale and free memory.")
    densify_until: float = setting(0.7, "[1e-6, 1]", "When the last round of densification comes.")
    densify_rounds: int = setting(14, "[0, 10000]", "The number of rounds of splitting and pruning.")
    densify_exponent: float = setting(1.3, "[0, 10]", "Splats grow towards the cap as (round/rounds)^this.")
    relocation: float = setting(0.12, "[0, 0.3]", "The share of splats, the least useful, that a round replaces.")
    opacity_decay: float = setting(0.96, "(0, 1]", "The factor on opacities in a round; short runs fade less.")
    clearance: float = setting(0.6, "[0, 1]", "Rounds prune this share of the way from the camera path to the scene.")
    short_run_epochs: float = setting(20.0, "[0, 1e6]", "Up to here there is no opacity decay, and the whole penalty.")
    long_run_sh_lr: float = setting(0.4, "[0, 1]", "The factor on sh_rest_lr that runs of many epochs fall to.")
    dropout: float = setting(0.35, "[0, 0.9]", "The share of splats that a step drops, in runs that would overfit.")
    overfit_cap: float = setting(3.0, "(0, 100]", "The factor on cap_scale in such runs.")
    overfit_sh_lr: float = setting(0.2, "[0, 1]", "The factor on sh_rest_lr in such runs.")

    geometry_loss_from: float = setting(0.35, "[0, 1]", "When the normal and NCC losses start.", fixed=True)
    geometry_loss_every: int = setting(4, "[0, 10000]", "Steps between those losses (+50% time each); 0 is never.")
    normal_weight: float = setting(0.1, "[0, 100]", "The weight of the depth-normal consistency loss.")
    ncc_weight: float = setting(0.0, "[0, 100]", "The weight of the multi-view NCC loss.")
    depth_weight: float = setting(3.0, "[0, 100]", "The weight of the loss that ties depth to points and planes.")
    sky_weight: float = setting(0.2, "[0, 100]", "The weight of the loss that keeps the scene and the sky apart.")
    median_depth_ratio: float = setting(0.6, "[0, 1]", "The share of median depth in those losses. The rest is mean.")

    renamed_settings: ClassVar[Renames] = {
        "position_rate": "means_lr", "scale_rate": "scales_lr", "rotation_rate": "quats_lr",
        "opacity_rate": "opacities_lr", "colour_rate": "sh_dc_lr", "harmonics_rate": "sh_rest_lr",
        "patience": "lr_steps_exponent", "position_decay": "means_lr_decay", "cooling_from": "lr_decay_from",
        "quarter_size_until": "quarter_resolution_until", "half_size_until": "half_resolution_until",
        "full_degree_from": "full_sh_from", "splat_density": "cap_scale", "fading": "opacity_decay",
        "growth_until": "densify_until", "growth_rounds": "densify_rounds", "growth_power": "densify_exponent",
        "smoothing_from": "geometry_loss_from", "smoothing_every": "geometry_loss_every",
        "median_share": "median_depth_ratio", "stereo_weight": "ncc_weight",
        "few_photo_cap": "overfit_cap", "few_photo_sh_lr": "overfit_sh_lr",
    }  # fmt: skip
    added_settings: ClassVar[dict[str, float]] = {"min_detail": 1.0}  # The stored `cap_scale` counted all pixels.
    earlier_schedule: ClassVar[dict[str, float]] = {
        "overdraw_weight": 0.0, "pixels_per_splat": 1e6, "lr_decay": 0.1, "short_run_epochs": 0.0,
        "depth_weight": 0.0, "sky_weight": 0.0, "clearance": 0.0, "sh_rest_moments": True, "tail_cutoff": 0.0,
        "mask_transients": False, "dropout": 0.0, "overfit_sh_lr": 1.0, "splats_per_detail": 0.0,
        "camera_motion": False, "overfit_cap": 1.0, "relocation": 0.0, "long_run_sh_lr": 1.0,
        "beta1": 0.9, "beta2": 0.99, "means_in_own_axes": False,
    }  # fmt: skip
    renamed_tensors: ClassVar[Renames] = {"usage": "densify_stats", "growth": "densify_state"}

    def ignored_settings(self, model: Model) -> dict[str, str]:
        cap_settings = "cap_scale", "overfit_cap", "splats_per_detail", "min_detail"
        ignored = dict.fromkeys(cap_settings, "max_splats is set") if self.max_splats else {}
        if not self.densify_rounds:
            names = ["densify_until", "densify_exponent", "relocation", "opacity_decay", "mask_transients"]
            ignored |= dict.fromkeys(names, "densify_rounds is 0")
        if not self.geometry_loss_every:
            names = [
                "geometry_loss_from",
                "normal_weight",
                "ncc_weight",
                "depth_weight",
                "sky_weight",
                "median_depth_ratio",
            ]
            ignored |= dict.fromkeys(names, "geometry_loss_every is 0")
        return ignored

    def geometry_loss(self, step: Step, fraction: float) -> NormalConsistency | None:
        """Return None unless this step renders depth and normals, for the geometry losses."""
        if fraction < self.geometry_loss_from or not self.geometry_loss_every or step.number % self.geometry_loss_every:
            return None
        return NormalConsistency(self.normal_weight, self.median_depth_ratio)

    def adam_options(self) -> AdamOptions:
        """`beta2` is low, since a splat's gradient differs widely between near, far and occluded views.

        A long memory of the largest would all but stop the splat. Equal decays (Orvieto and Gower 2025) also bound the
        ratio of the moments by 1, and make a splat's first steps a short warm-up.
        """
        return AdamOptions(self.beta1, self.beta2, float(self.means_in_own_axes))

    def learning_rates(self, step: Step, splats: int, views: int) -> LearningRates:
        """Positions move by about the splats' spacing as a camera sees it, whatever the scene's scale."""
        scale = min(1.0, (_SHORT_RUN / step.expected_steps) ** self.lr_steps_exponent)
        decay = 1 - (1 - self.lr_decay) * max(0.0, step.fraction - self.lr_decay_from) / (1 - self.lr_decay_from)
        return LearningRates(
            position=self.means_lr / math.sqrt(max(splats, 1)) * scale * self.means_lr_decay**step.fraction,
            log_scale=self.scales_lr * scale * decay,
            quaternion=self.quats_lr * scale * decay,
            opacity_logit=self.opacities_lr * scale * decay,
            color=self.sh_dc_lr * decay,
            harmonics=self.sh_rest_lr * scale * decay * self._sh_rest_factor(step.expected_steps, views),
        )

    def _sh_rest_factor(self, steps: float, views: int) -> float:
        """Given many epochs, view dependence learns each photo's own blur and noise, which other views do not share."""
        long_run = max(math.sqrt(self._underfitting(steps, views)), self.long_run_sh_lr)
        return min(long_run, 1 - (1 - self.overfit_sh_lr) * self.overfitting(steps, views))

    def overdraw_penalty(self, step: Step, views: int, detail: float) -> float:
        """Overdraw costs a timed run steps, which it needs if it has few epochs or much `detail` to learn."""
        for_detail = min(1.0, detail / (_DETAIL_PER_STEP * step.expected_steps)) * step.is_timed
        share = max(self._underfitting(step.expected_steps, views), for_detail, _MIN_OVERDRAW_SHARE)
        return self.overdraw_weight * share

    def raster_tolerance(self, step: Step, views: int) -> float:
        return (
            self.tail_cutoff * math.sqrt(self._underfitting(step.expected_steps, views)) * (step.fraction < _EXACT_FROM)
        )

    def relocated_share(self, step: Step) -> float:
        """Until the depth loss holds plain surfaces in place, only the splats that started on them do."""
        return self.relocation * (step.fraction > self.geometry_loss_from)

    def opacity_factor(self, step: Step, views: int) -> float:
        return self.opacity_decay ** (1 - self._underfitting(step.expected_steps, views))

    def _underfitting(self, steps: float, views: int) -> float:
        """Return 1 for a run of few epochs, and less for a longer one.

        A short run is limited by time, and gains from opaque splats, which are quick to draw. A long one is limited by
        its photos, and fainter, overlapping splats generalize better to the views between them.
        """
        return min(1.0, self.short_run_epochs * views / steps)

    def overfitting(self, steps: float, views: int) -> float:
        """Return 1 for a run with too few photos for its length, which needs regularizing, and 0 for most others."""
        first, last = _FEW_PHOTO_OVERFITTING_EPOCHS if views <= _FEW_PHOTOS else _OVERFITTING_EPOCHS
        return min(max((steps / views - first) / (last - first), 0.0), 1.0)

    def cap(self, data: TrainingSet, steps: float, is_timed: bool = True, paced_steps: float | None = None) -> int:
        """More splats repay their cost only when there is both detail to show and time to fit them.

        A run of many epochs gets fewer, because it would spend the rest on what only one photo shows. Under a budget
        of steps, splats cost the run none of them, so it gets as many as the detail can use. So does a GPU, whose steps
        take little longer with twice the splats. `paced_steps` are those that the budget holds at the present pace.
        """
        if self.max_splats:
            return self.max_splats
        underfitting = self._underfitting(steps, len(data.photos)) if self.short_run_epochs else 1.0
        scale = self.cap_scale * max(math.sqrt(underfitting), _MIN_CAP_SHARE)
        scale *= self.overfit_cap ** self.overfitting(steps, len(data.photos))  # Dropout needs splats to spare.
        steps = paced_steps or steps
        detail = data.useful_detail(self.min_detail, steps)
        least = (
            0
            if is_timed and data.device.type == "cpu"
            else min(self.splats_per_detail * detail, _MAX_SPLATS_PER_STEP * steps)
        )
        return int(max(1, least, scale * math.sqrt(detail * steps)))

    def image_scale(self, fraction: float) -> float:
        if fraction < self.quarter_resolution_until:
            return 0.25
        return 0.5 if fraction < self.half_resolution_until else 1.0

    def is_ending(self, step: Step) -> bool:
        return step.fraction >= self.lr_decay_from

    def pixel_stride(self, camera: Camera, opaque_share: float, splats: int, step: Step, views: int) -> int:
        """Return the stride at which a step spends about as long on its pixels as on its splats.

        The end of a run takes more pixels, which lowers the gradients' noise and shows SSIM the finest structure. So
        does a run of many epochs, which has more to gain from that than from further steps.
        """
        per_splat = self.pixels_per_splat * (_FINAL_PIXELS if self.is_ending(step) else 1)
        per_splat /= max(math.sqrt(self._underfitting(step.expected_steps, views)), 1 / _LONG_RUN_PIXELS)
        wanted = max(per_splat * splats, _MIN_STEP_PIXELS)
        stride = round(math.sqrt(camera.width * camera.height * opaque_share / wanted))
        return max(1, min(stride, camera.width, camera.height))

    def sh_degree(self, fraction: float) -> int:
        return min(MAX_SH_DEGREE, int(MAX_SH_DEGREE * fraction / self.full_sh_from))


def max_splats_in_memory(data: TrainingSet, held: int = 0, sh_rest_moments: bool = False) -> int:
    """Return how many splats the device has room to train. The model and its moments already take `held` bytes."""
    pixels = max(view.camera.width * view.camera.height for view in data.photos.views)
    room = _MEMORY_SHARE * (free_memory(data.device) + held) - data.photos.limit - _BYTES_PER_PIXEL * pixels
    return max(MIN_SPLATS, int(room / (_BYTES_PER_SPLAT + _SH_MOMENT_BYTES * sh_rest_moments)))
