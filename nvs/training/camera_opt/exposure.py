"""Exposure compensation: fitting each training photo's exposure and white balance, and the shared vignetting.

Where EXIF states the exposures, the gains start from those, and a held-out photo's gain is predicted from its own.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from nvs.geometry.view_selection import interpolate_from_neighbours, pose_embedding
from nvs.kernels.device_values import copy_into
from nvs.kernels.formulas.exposure import gain
from nvs.models.method import PhotoParams, TrainingSet
from nvs.project.corrections import Corrections
from nvs.project.views import View
from nvs.training.camera_opt.processing import ProcessingOptimizer
from nvs.training.camera_opt.rprop_adam import RpropAdam, StepSizes

_GAIN_STEPS = StepSizes(initial=0.015, max=0.06, final_max=0.002, min=5e-4, growth=1.8, shrinkage=0.4)
_VIGNETTING_STEPS = StepSizes(initial=0.002, max=0.01, final_max=0.001, min=2e-4, growth=1.3, shrinkage=0.7)
_SLOPE_STEPS = StepSizes(initial=0.01, max=0.05, final_max=2e-4, min=1e-4, growth=1.3, shrinkage=0.5)
# Each row is what a unit of exposure, or of one of two tints, adds to the log gains. Tints vary far less than exposure.
_AXES = np.array([[1, 1, 1], [0.3, 0, -0.3], [0.1, -0.2, 0.1]])
_PER_STOP = np.log(2) / 2.2  # the log gain in sRGB of twice the light
_MAX_STATED = 1.2  # Beyond four stops from the mean, it is surely the light that changed.
_DECAY = 1.0  # of a photo's deviation from what its EXIF implies
# The optimized gains are those that this colour gets. Otherwise a change of the shoulder would move them all with it.
_MIDDLE_GREY = 0.5
_MAX_SLOPE = 2.0
_NEIGHBOURS = 2
_SIGNIFICANCE = 3.0  # standard errors


def stated_log_gains(views: Sequence[View], training: Sequence[View]) -> np.ndarray:
    """Return the log gains [views] that EXIF implies, from the `training` views' mean. Without EXIF it is 0."""
    known = [view.exposure_value for view in training if view.exposure_value is not None]
    values = np.array([view.exposure_value for view in views], float)
    log_gains = _PER_STOP * (np.mean(known or 0) - values) * bool(known)
    # Equal values must give exactly 0, however their mean is rounded.
    return np.nan_to_num(log_gains).clip(-_MAX_STATED, _MAX_STATED).round(9)


class ExposureOptimizer:
    """An `ExposureModel` whose log gains average to zero over the photos, so that the scene keeps their mean colors.

    A photo's gain is a shared slope times its stated gain, plus its own deviation. The slope is 1 in steady light,
    and 0 where automatic exposure only made up for a change in the light. Every step informs it, so it is soon found.
    """

    def __init__(self, data: TrainingSet, start: Corrections, depth: float, with_processing: bool = False) -> None:
        """`depth` is the scene's typical distance."""
        self._views = views = data.photos.views
        self._poses, self._depth = np.stack([view.camera.pose for view in views]), depth
        self._stated = stated_log_gains(views, views)
        log_gains, slope = np.outer(self._stated, np.ones(3)), np.ones(1)
        if start.log_gains:
            log_gains = np.array([start.log_gains.get(view.name, np.zeros(3)) for view in views])
            log_gains *= 1 - _MIDDLE_GREY * start.shoulder
            slope = np.linalg.lstsq(self._stated[:, None], log_gains.mean(1))[0]  # as the earlier run found it
        self._gains = RpropAdam(log_gains @ np.linalg.inv(_AXES), _GAIN_STEPS, _DECAY * self._stated.any())
        self._vignetting = RpropAdam(start.vignetting[None], _VIGNETTING_STEPS)
        self._slope = RpropAdam(slope[None], _SLOPE_STEPS)
        self.processing = ProcessingOptimizer(data, start) if with_processing else None
        self.tensor = torch.empty(log_gains.size + 2, device=data.device)  # log gains [3, views], then the vignetting
        self.copy_to_device()

    def gains(self, views: Tensor, squared_radii: Tensor) -> Tensor:
        views = views[(None,) * (squared_radii.ndim - views.ndim)]
        # Unlike indexing, index_select adds up its gradient in a fixed order.
        log_gains = self.tensor[:-2].view(3, -1).index_select(1, views.flatten()).view(3, *views.shape)
        return gain(log_gains, self.tensor[-2], self.tensor[-1], squared_radii)

    def photo_params(self, view: Tensor) -> PhotoParams:
        assert self.processing is not None
        curve, local_gains, light = self.processing.photo_params(view)
        log_gains = self.tensor[:-2].view(3, -1).index_select(1, view)[:, 0]
        log_gains = log_gains / torch.rsub(curve[:1], 1, alpha=_MIDDLE_GREY)
        return PhotoParams(torch.cat([log_gains, self.tensor[-2:], curve]), local_gains, light)

    def tensors(self) -> list[Tensor]:
        return [self.tensor] if self.processing is None else [self.tensor, self.processing.tensor]

    def parts_in_use(self) -> tuple[str, ...]:
        return () if self.processing is None else self.processing.parts_in_use()

    def step(self, grad: np.ndarray, fraction: float) -> None:
        d_gains, slope = grad[:-2].reshape(3, -1).T @ _AXES.T, self._slope.values.item()
        self._gains.step(d_gains, fraction, prior=np.outer(slope * self._stated, [1, 0, 0]))
        self._slope.step(self._stated[None] @ d_gains[:, :1], fraction)
        self._gains.values[:, 0] += (self._slope.values.item() - slope) * self._stated
        self._gains.values -= self._gains.values.mean(0)
        self._vignetting.step(grad[None, -2:], fraction)

    def copy_to_device(self) -> None:
        copy_into(self.tensor, np.append((self._gains.values @ _AXES).T, self._vignetting.values))

    def state(self) -> dict[str, np.ndarray]:
        state = {"exposures": self._gains.state, "lens": self._vignetting.state, "processing.slope": self._slope.state}
        others = {} if self.processing is None else self.processing.state()
        return state | {f"processing.{name}": values for name, values in others.items()}

    def added_to(self, corrections: Corrections, held_out: Sequence[View]) -> Corrections:
        """The `held_out` views' values come from their EXIF and their neighbours, which a camera treats alike."""
        names = [view.name for view in (*self._views, *held_out)]
        poses = np.reshape([view.camera.pose for view in held_out], (-1, 4, 4))

        def by_name(values: np.ndarray, expected: np.ndarray) -> dict[str, np.ndarray]:
            own, others = np.split(expected[:, None], [len(values)])
            predicted = others + interpolate_from_neighbours(self._poses, values - own, poses, self._depth)
            return dict(zip(names, [*values, *predicted], strict=True))

        shoulder = 0.0 if self.processing is None else self.processing.shoulder
        log_gains = self._gains.values @ _AXES / (1 - _MIDDLE_GREY * shoulder)
        stated = stated_log_gains([*self._views, *held_out], self._views)
        log_gains_by_name = by_name(log_gains, self._local_slope(log_gains.mean(1)) * stated)
        corrections = replace(corrections, log_gains=log_gains_by_name, vignetting=self._vignetting.values[0].copy())
        if self.processing is None:
            return corrections
        parts = {name: by_name(values, np.zeros(len(names))) for name, values in self.processing.parts().items()}
        return replace(corrections, shoulder=shoulder, parts=parts)

    def _local_slope(self, log_gains: np.ndarray) -> float:
        """Regress the fitted gains' differences between neighbours on the stated ones'. It is 0 if chance explains it.

        Over the whole capture, the model's view-dependent colour takes on some of the exposure, which would bias it.
        """
        if len(log_gains) <= _NEIGHBOURS or not self._stated.any():
            return 0.0
        embedded = pose_embedding(self._poses, self._depth)
        neighbours = KDTree(embedded).query(embedded, _NEIGHBOURS + 1)[1][:, 1:]
        stated, fitted = (each - each[neighbours].mean(1) for each in (self._stated, log_gains))
        slope = stated @ fitted / (power := stated @ stated + 1e-6)
        error = np.sqrt(np.mean((fitted - slope * stated) ** 2) / power)
        return min(slope, _MAX_SLOPE) if slope > _SIGNIFICANCE * error else 0.0
