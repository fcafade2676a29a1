"""Beyond gains, splats fit the camera's response curve, and each photo's tone curve, local gains and light.

Those three parts have many parameters, and fitting what is right already only adds noise. So they start switched off,
and early in the run a few photos are compared with the model, to see which of them would explain its errors.
"""

from bisect import bisect
from collections.abc import Callable, Sequence
from itertools import accumulate, compress, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor

from nvs import progress
from nvs.kernels.device_values import copy_into
from nvs.models.base import Model
from nvs.models.exposure_fit import PhotoSample
from nvs.models.method import Batch, TrainingSet
from nvs.project.corrections import GRID_SIDE, PART_SIZES, Corrections
from nvs.project.views import View
from nvs.training.camera_opt.rprop_adam import RpropAdam, StepSizes

_SHOULDER_STEPS = StepSizes(initial=0.005, max=0.02, final_max=0.002, min=5e-4, growth=1.3, shrinkage=0.7)
_MAX_SHOULDER = 0.8
_STEPS = StepSizes(initial=0.015, max=0.06, final_max=0.002, min=5e-4, growth=1.8, shrinkage=0.4)
_MIN_PIXELS = 300
# At the first of these fractions of the budget the model has its shape, and has not yet learnt single photos by heart.
# Its normals are still rough, so a run with local gains looks for changing light once more.
_CHOOSE_AT = 0.2, 0.5
_MIN_EPOCHS = 8  # A shorter run visits a photo too seldom to fit more than its gains.


def _grid_axes() -> np.ndarray:
    """Return the grid's cosine basis without its constant, which is the gain. Higher frequencies count for less."""
    waves, frequencies = dct(np.eye(GRID_SIDE), axis=0, norm="ortho"), np.arange(GRID_SIDE)
    return np.kron(waves, waves)[1:] * (GRID_SIDE / 2 / np.hypot(frequencies[:, None], frequencies).reshape(-1, 1)[1:])


class _Part(NamedTuple):
    axes: np.ndarray  # [parameters, size]: what a unit of each optimized parameter adds to the stored values
    decay: float  # AdamW's weight decay
    min_share: float  # It is switched on if it explains this share of the typical photo's squared error,
    min_change: float  # and changes its colours by this much, as a root mean square.


# Nine real captures in steady light measure changes of at most 0.009, 0.015 and 0.004. Tourists' photos of a statue
# measure 0.03, 0.05 and 0.012. The tone's axes bend the highlights, and raise the contrast.
_PARTS = {
    "tone": _Part(np.array([[1, 0], [-0.8, -0.4]]), 0.5, 0.03, 0.012),
    "local_gains": _Part(_grid_axes(), 1.0, 0.1, 0.02),
    "light": _Part(2 * np.eye(3), 0.5, 0.007, 0.007),
}
# These are the parts' places in a photo's row of the optimizer's tensor, after the shoulder.
_COLUMNS = dict(zip(PART_SIZES, starmap(slice, pairwise(accumulate(PART_SIZES.values(), initial=1))), strict=True))


def choose_parts(model: Model, views: Sequence[View], corrections: Corrections, has_alpha: bool) -> list[bool]:
    """Tell for each part whether a linear fit to these photos is much worse without it than with all of them."""
    explained, totals = [], []
    for view in views:
        sample, exposure = PhotoSample(model, corrections.refined(view), has_alpha), corrections.exposure(view)
        if exposure is None or len(sample) < _MIN_PIXELS:
            continue
        errors, jacobians = sample.linearized(exposure)
        totals.append(_unexplained(errors, list(jacobians.values())))
        others = ([each for name, each in jacobians.items() if name != part] for part in _PARTS)
        explained.append([_unexplained(errors, each) - totals[-1] for each in others])
    if not explained:
        return [False] * len(_PARTS)
    shares = np.median(np.array(explained) / (np.array(totals)[:, None] + explained + 1e-12), 0)
    changes = np.sqrt(np.median(explained, 0).clip(0))
    tone, local_gains, light = (
        bool(share > part.min_share and change > part.min_change)
        for part, share, change in zip(_PARTS.values(), shares, changes, strict=True)
    )
    # A change of light is never without local changes. Asking for both keeps chance from changing how a run is scored.
    return [tone, local_gains, light and (local_gains or "local_gains" in corrections.parts)]


def _unexplained(errors: np.ndarray, jacobians: list[np.ndarray]) -> float:
    """Return the mean squared error that a least-squares fit leaves."""
    jacobian = np.hstack(jacobians)
    step = np.linalg.solve(jacobian.T @ jacobian + 1e-5 * len(errors) * np.eye(jacobian.shape[1]), jacobian.T @ errors)
    return float(np.mean((errors - jacobian @ step) ** 2))


class ProcessingOptimizer:
    """Each part averages to zero over the photos, so it cannot take over anything that belongs to the scene."""

    def __init__(self, data: TrainingSet, start: Corrections) -> None:
        self._data, views = data, data.photos.views
        self._rotations = np.stack([view.camera.pose[:3, :3] for view in views])
        self._shoulder = RpropAdam(np.full((1, 1), start.shoulder), _SHOULDER_STEPS)
        self._adams = {}
        for name, part in _PARTS.items():
            given = [start.parts.get(name, {}).get(view.name, np.zeros(PART_SIZES[name])) for view in views]
            self._adams[name] = RpropAdam(np.array(given) @ np.linalg.pinv(part.axes), _STEPS, part.decay)
        self._switches = np.array([name in start.parts for name in _PARTS], np.float64)
        self._choices = np.zeros(1)  # how many of _CHOOSE_AT have passed
        # A row holds the shoulder and a photo's parts. The light is in its camera's axes, as splats' normals are.
        self.tensor = torch.empty(len(views), 1 + sum(PART_SIZES.values()), device=data.device)
        self.copy_to_device()

    @property
    def shoulder(self) -> float:
        return float(self._shoulder.values[0, 0])

    def parts(self) -> dict[str, np.ndarray]:
        """Return the values [views, size] of those that are switched on."""
        return {name: adam.values @ _PARTS[name].axes for name, adam in self._adams.items() if self._is_on(name)}

    def parts_in_use(self) -> tuple[str, ...]:
        return tuple(compress(_PARTS, self._switches))

    def photo_params(self, view: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return a photo's shoulder, curvature and black level [3], and its local gains and light if they are on."""
        row = self.tensor.index_select(0, view)[0]
        curve, local_gains, light = row.split([3, PART_SIZES["local_gains"], PART_SIZES["light"]])
        return curve, local_gains if self._is_on("local_gains") else None, light if self._is_on("light") else None

    def choose_parts_if_due(self, batch: Batch, model: Model, corrections: Callable[[], Corrections]) -> None:
        """The main rank chooses for all ranks. A part that is on stays on."""
        step, photos, due = batch.first, self._data.photos, bisect(_CHOOSE_AT, batch.first.fraction)
        if due <= self._choices[0]:
            return
        is_open = not self._choices[0] or (self._is_on("local_gains") and not self._is_on("light"))
        needed = [False] * len(_PARTS)
        with batch.comm.sharing_oom():
            if batch.comm.is_main and is_open and step.expected_steps >= _MIN_EPOCHS * len(photos):
                views = [photos.views[index] for index in photos.sample[::2]]
                needed = choose_parts(model, views, corrections(), self._data.has_alpha)
        if found := [name for name, on in zip(_PARTS, needed, strict=True) if on and not self._is_on(name)]:
            progress.note(
                f"The photos differ in more than exposure. Also fitting: {', '.join(found).replace('_', ' ')}."
                + " So eval scores only right halves, and meshes take the model's colours." * ("light" in found)
            )
        self._switches[:], self._choices[0] = np.maximum(self._switches, batch.comm.sum_scalars(*needed)), due

    def _is_on(self, part: str) -> bool:
        return bool(self._switches[list(_PARTS).index(part)])

    def step(self, grad: np.ndarray, fraction: float) -> None:
        self._shoulder.step(grad[:, :1].sum(0, keepdims=True), fraction)
        self._shoulder.values[:] = self._shoulder.values.clip(0, _MAX_SHOULDER)
        for name, adam in self._adams.items():
            if self._is_on(name):
                d_values = grad[:, _COLUMNS[name]]
                if name == "light":
                    d_values = np.einsum("vij,vj->vi", self._rotations, d_values)
                adam.step(d_values @ _PARTS[name].axes.T, fraction)
                adam.values -= adam.values.mean(0)

    def copy_to_device(self) -> None:
        rows = np.zeros(self.tensor.shape, np.float32)
        rows[:, 0] = self.shoulder
        for name, values in self.parts().items():
            rows[:, _COLUMNS[name]] = np.einsum("vij,vi->vj", self._rotations, values) if name == "light" else values
        copy_into(self.tensor, rows)

    def state(self) -> dict[str, np.ndarray]:
        adams = {name: adam.state for name, adam in self._adams.items()}
        return adams | {"shoulder": self._shoulder.state, "switches": self._switches, "choices": self._choices}
