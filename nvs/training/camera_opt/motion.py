"""Fitting a video's exposure time, and refining the readout and the velocities that `process` measured."""

from collections.abc import Sequence

import numpy as np
import torch

from nvs.geometry.shutter import MOTION_SIZE, OFFSET, READOUT, TIME_VARIANCE, VELOCITY, absorbed_shear
from nvs.kernels.device_values import copy_into
from nvs.models.method import TrainingSet
from nvs.project.views import View
from nvs.training.camera_opt.poses import flow_basis
from nvs.training.camera_opt.rprop_adam import RpropAdam, StepSizes

_PRIOR_EXPOSURE = 0.008  # seconds, which is between what a phone takes in daylight and indoors
_SHUTTER_STEPS = StepSizes(initial=2e-4, max=5e-4, final_max=5e-5, min=2e-5, growth=1.2, shrinkage=0.7)  # seconds
# The unit of these is the video's typical speed.
_VELOCITY_STEPS = StepSizes(initial=0.03, max=0.09, final_max=0.01, min=0.003, growth=1.3, shrinkage=0.6)
_WARM_UP = 0.06  # of the budget; until then the model is too vague to show a pixel of blur


class MotionOptimizer:
    """This fits the motion (nvs.geometry.shutter) of each training frame, and works out those of the held-out ones."""

    def __init__(
        self,
        data: TrainingSet,
        held_out: Sequence[View],
        readout: np.ndarray,
        start: dict[str, np.ndarray],
        depth: float,
    ) -> None:
        """Begin at the project's `readout` [2], or at an earlier run's motions. `depth` is the scene's distance."""
        views, self._count = [*data.photos.views, *held_out], len(data.photos)
        self._absorbed = np.stack([absorbed_shear(view.camera, data.points) for view in views])
        self._measured = np.array([np.zeros(6) if view.velocity is None else view.velocity for view in views])
        bases = np.stack([flow_basis(view.camera, data.points, depth) for view in data.photos.views])
        flows = np.linalg.solve(bases, self._measured[: self._count, :, None])[..., 0]
        self._bases = bases * (np.linalg.norm(flows, axis=1).mean() + 1e-9)
        self._gauge = flows / (np.linalg.norm(flows) + 1e-30)
        changes, shutter = np.zeros((self._count, 6)), np.append(readout, _PRIOR_EXPOSURE)
        if start:
            motions = np.array([start[view.name] for view in data.photos.views])
            changes = motions[:, VELOCITY] - self._measured[: self._count]
            shutter = np.append(motions[0, READOUT], np.sqrt(12 * abs(motions[0, TIME_VARIANCE])))
        self._velocities = RpropAdam(np.linalg.solve(self._bases, changes[..., None])[..., 0], _VELOCITY_STEPS)
        self._shutter = RpropAdam(shutter[None], _SHUTTER_STEPS)  # the readout, and then the exposure time
        self.tensor = torch.empty(self._count, MOTION_SIZE, device=data.device)  # the motions, for the trainer
        self.copy_to_device()

    def motions(self) -> np.ndarray:
        """Return [views, MOTION_SIZE]. The held-out frames come last, and have their velocities as measured."""
        velocities, (*readout, exposure) = self._measured.copy(), self._shutter.values[0]
        velocities[: self._count] += np.einsum("vij,vj->vi", self._bases, self._velocities.values)
        motions = np.empty((len(velocities), MOTION_SIZE))
        motions[:, VELOCITY], motions[:, READOUT], motions[:, TIME_VARIANCE] = velocities, readout, exposure**2 / 12
        motions[:, OFFSET] = -np.einsum("k,vkij,vj->vi", readout, self._absorbed, velocities)
        return motions

    def step(self, grad: np.ndarray, fraction: float) -> None:
        if fraction < _WARM_UP:
            return
        through_offset = -np.einsum("vi,vkij->vkj", grad[:, OFFSET], self._absorbed[: self._count])
        by_readout = grad[:, READOUT].sum(0) + np.einsum("vkj,vj->k", through_offset, self._motions[:, VELOCITY])
        by_velocity = grad[:, VELOCITY] + self._motions[0, READOUT] @ through_offset
        # The exposure time takes the gradient of its variance, which has the same sign and does not vanish at zero.
        self._shutter.step(np.append(by_readout, grad[:, TIME_VARIANCE].sum())[None], fraction)
        self._shutter.values[0, 2] = max(self._shutter.values[0, 2], 0)
        self._velocities.step(np.einsum("vij,vi->vj", self._bases, by_velocity), fraction)
        # Faster frames with shorter times look the same. Fixing that gauge keeps the times right for held-out frames.
        self._velocities.values -= self._gauge * np.sum(self._gauge * self._velocities.values)

    def copy_to_device(self) -> None:
        self._motions = self.motions()[: self._count]
        copy_into(self.tensor, self._motions)

    def state(self) -> dict[str, np.ndarray]:
        return {"velocities": self._velocities.state, "shutter": self._shutter.state}
