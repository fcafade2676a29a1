"""Fitting each training photo's exposure and white balance, and the vignetting that all share."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.view_selection import interpolate_from_neighbours
from nvs.models.exposure import gains
from nvs.project.views import View
from nvs.training.camera_opt.rprop_adam import RpropAdam, StepSizes

_GAIN_STRIDES = StepSizes(first=0.015, longest=0.06, last=0.002, shortest=5e-4, growth=1.8, shrinkage=0.4)
_VIGNETTING_STRIDES = StepSizes(first=0.002, longest=0.01, last=0.001, shortest=2e-4, growth=1.3, shrinkage=0.7)
# Rows: what a unit of exposure and of two tints adds to the log gains. Tints vary far less than exposure does.
_AXES = np.array([[1, 1, 1], [0.3, 0, -0.3], [0.1, -0.2, 0.1]])


class ExposureOptimizer:
    """An `Appearance` whose log gains average to zero over the photos, so that the scene keeps their mean colours."""

    def __init__(
        self, views: Sequence[View], log_gains: np.ndarray, vignetting: np.ndarray, depth: float, device: torch.device
    ) -> None:
        """Start at `log_gains` [views, 3] and `vignetting` [2]. `depth` is the scene's typical distance."""
        self._poses, self._depth = np.stack([view.camera.pose for view in views]), depth
        self.exposures = RpropAdam(log_gains @ np.linalg.inv(_AXES), _GAIN_STRIDES)
        self.lens = RpropAdam(vignetting[None], _VIGNETTING_STRIDES)
        self.tensor = torch.empty(3 * len(views) + 2, device=device)  # log gains [3, views], then the vignetting
        self.publish()

    def gains(self, views: Tensor, squared_radii: Tensor) -> Tensor:
        views = views[(None,) * (squared_radii.ndim - views.ndim)]
        # Unlike indexing, this adds up its gradient in a fixed order.
        log_gains = self.tensor[:-2].view(3, -1).index_select(1, views.flatten()).view(3, *views.shape)
        return gains(log_gains, self.tensor[-2:], squared_radii)

    def look(self, view: int) -> Tensor:
        return torch.cat([self.tensor[:-2].view(3, -1)[:, view], self.tensor[-2:]])

    @property
    def log_gains(self) -> np.ndarray:
        return self.exposures.values @ _AXES

    @property
    def vignetting(self) -> np.ndarray:
        return self.lens.values[0].copy()

    def log_gains_at(self, poses: np.ndarray) -> np.ndarray:
        """[N, 3] for photos that took no part: automatic exposure treats neighbouring views alike."""
        return interpolate_from_neighbours(self._poses, self.log_gains, poses, self._depth)

    def update(self, gradient: np.ndarray, fraction: float) -> None:
        self.exposures.step(gradient[:-2].reshape(3, -1).T @ _AXES.T, fraction)
        self.exposures.values[:] -= self.exposures.values.mean(0)
        self.lens.step(gradient[None, -2:], fraction)

    def publish(self) -> None:
        values = np.append(self.log_gains.T, self.vignetting)
        self.tensor.detach().copy_(torch.from_numpy(values.astype(np.float32)))
