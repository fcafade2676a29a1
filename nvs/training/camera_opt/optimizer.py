"""What the loop fits beside the model: the photos' poses and appearance. It knows nothing of methods."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.focus import typical_depths
from nvs.models.method import Batch, TrainingSet
from nvs.project.corrections import Corrections
from nvs.project.runs import Run
from nvs.training.camera_opt.exposure import ExposureOptimizer
from nvs.training.camera_opt.poses import PoseOptimizer
from nvs.training.camera_opt.rprop_adam import RpropAdam

# Gradients add up on the device for a few steps, and are then applied on the host. A method that takes one photo a step
# loses nothing by the delay. One that draws rays from all photos gets less noise, but needs enough updates in all.
_FEWEST_STEPS, _MOST_STEPS = 2, 8
_UPDATES = 250


class CameraOptimizer:
    def __init__(self, run: Run, data: TrainingSet, start: Corrections) -> None:
        """Corrections in `start` that the run is not to fit stay as they are, since the model was made for them."""
        config, views, device = run.config, data.photos.views, data.device
        self._names = [view.name for view in views]
        held_out = set(config.held_out)
        self._held_out = {view.name: view.camera.pose for view in run.project.views if view.name in held_out}
        searching = not data.has_poses and config.parent is None
        self._most_steps = _FEWEST_STEPS if searching else _MOST_STEPS
        self._poses: PoseOptimizer | None = None
        self._appearance: ExposureOptimizer | None = None
        self._fitted: dict[str, PoseOptimizer | ExposureOptimizer] = {}
        if not (config.refine_poses or config.appearance or start):
            return
        depths = typical_depths([view.camera for view in views], data.points)
        if config.refine_poses or start.twists:
            twists = np.array([start.twists.get(name, np.zeros(6)) for name in self._names])
            self._poses = PoseOptimizer(data, twists, depths, searching)
            self._fitted |= {"poses": self._poses} if config.refine_poses else {}
        if config.appearance or start.log_gains:
            log_gains = np.array([start.log_gains.get(name, np.zeros(3)) for name in self._names])
            self._appearance = ExposureOptimizer(views, log_gains, start.vignetting, float(np.median(depths)), device)
            self._fitted |= {"appearance": self._appearance} if config.appearance else {}
        for fit in self._fitted.values():
            fit.tensor.requires_grad_().grad = torch.zeros_like(fit.tensor)

    def applied_to(self, batch: Batch) -> Batch:
        if self._poses is None and self._appearance is None:
            return batch
        poses = None if self._poses is None else self._poses.tensor
        return replace(batch, steps=[replace(step, poses=poses, appearance=self._appearance) for step in batch.steps])

    def advance(self, batch: Batch) -> None:
        """Call after the batch's backward passes. Ranks never hold gradients back, or their states would differ."""
        step, alone = batch.first, len(batch.steps) == batch.comm.size == 1
        period = min(max(int(step.expected_steps / _UPDATES), _FEWEST_STEPS), self._most_steps)
        if not self._fitted or (alone and (step.number + 1) % period):
            return
        batch.comm.all_reduce([_gradient(fit) for fit in self._fitted.values()])
        for fit in self._fitted.values():
            fit.update(_gradient(fit).cpu().numpy().astype(np.float64), step.fraction)
            fit.publish()
            _gradient(fit).zero_()

    def forget(self) -> None:
        """Clear the gradients of a batch that was not finished."""
        for fit in self._fitted.values():
            _gradient(fit).zero_()

    def corrections(self) -> Corrections:
        """For the held-out views too, whose photos play no part in it."""
        names, others = [*self._names, *self._held_out], np.reshape(list(self._held_out.values()), (-1, 4, 4))
        found = Corrections.none()
        if (poses := self._poses) is not None:
            twists = [*poses.twists, *poses.twists_at(others)]
            found = replace(found, twists=dict(zip(names, twists, strict=True)))
        if (appearance := self._appearance) is not None:
            log_gains = [*appearance.log_gains, *appearance.log_gains_at(others)]
            found = replace(found, log_gains=dict(zip(names, log_gains, strict=True)), vignetting=appearance.vignetting)
        return found

    def state(self) -> dict[str, Tensor]:
        """With `Run.corrections` as the start, all that `restore` needs to go on exactly as this would have."""
        state = {name: torch.from_numpy(descent.state) for name, descent in self._descents().items()}
        return state | {f"{name}.gradient": _gradient(fit) for name, fit in self._fitted.items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, descent in self._descents().items():
            descent.state[:] = state[name].cpu().numpy()
        for name, fit in self._fitted.items():
            _gradient(fit).copy_(state[f"{name}.gradient"])
        for each in (self._poses, self._appearance):
            if each is not None:
                each.publish()

    def _descents(self) -> dict[str, RpropAdam]:
        descents = {} if self._poses is None else {"poses": self._poses.descent}
        if self._appearance is not None:
            descents |= {"exposures": self._appearance.exposures, "lens": self._appearance.lens}
        return descents


def _gradient(fit: PoseOptimizer | ExposureOptimizer) -> Tensor:
    assert fit.tensor.grad is not None
    return fit.tensor.grad
