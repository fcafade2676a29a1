"""The camera optimizer, which hands the poses and exposures to each step and applies their gradients."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from nvs.geometry.focus import typical_depths
from nvs.models.method import Batch, FindsTransients, Trainer, TrainingSet
from nvs.models.registry import METHODS
from nvs.project.corrections import Corrections
from nvs.project.runs import Run
from nvs.training.camera_opt.exposure import ExposureOptimizer
from nvs.training.camera_opt.motion import MotionOptimizer
from nvs.training.camera_opt.poses import PoseOptimizer
from nvs.training.camera_opt.processing import ProcessingOptimizer

# Gradients accumulate on the device for a few steps, and are then applied on the host. A method that takes one photo a
# step loses nothing by the delay. One that draws rays from all photos gets less noise, but needs enough updates in all.
_MIN_PERIOD, _MAX_PERIOD = 2, 8  # steps
_TARGET_UPDATES = 250


class CameraOptimizer:
    def __init__(self, run: Run, data: TrainingSet, start: Corrections, trainer: Trainer) -> None:
        """Corrections in `start` that the run is not to fit stay as they are, since the model was made for them."""
        config, views, held_out = run.config, data.photos.views, set(run.config.held_out)
        self._names = [view.name for view in views]
        self._held_out, self._trainer = [view for view in run.project.views if view.name in held_out], trainer
        from_scratch = not data.has_poses and config.parent is None
        self._max_period = _MIN_PERIOD if from_scratch else _MAX_PERIOD
        self._poses: PoseOptimizer | None = None
        self._exposure: ExposureOptimizer | None = None
        self._motion: MotionOptimizer | None = None
        self._trainable: dict[str, PoseOptimizer | ExposureOptimizer | ProcessingOptimizer | MotionOptimizer] = {}
        self._grads: dict[str, Tensor] = {}
        traits = METHODS[config.method].traits
        self._pipelined = data.device.type == "cuda" and traits.one_photo_per_step
        self._in_flight: tuple[dict[str, Tensor], torch.cuda.Event] | None = None  # host copies, and their arrival
        fits_motion = config.settings.get("camera_motion") and any(view.velocity is not None for view in views)
        if not (config.refine_poses or config.appearance or fits_motion or start):
            return
        depths = typical_depths([view.camera for view in views], data.points)
        if config.refine_poses or start.twists:
            twists = np.array([start.twists.get(name, np.zeros(6)) for name in self._names])
            self._poses = PoseOptimizer(data, twists, depths, from_scratch)
            self._trainable |= {"poses": self._poses} if config.refine_poses else {}
        if config.appearance or start.log_gains:
            self._exposure = ExposureOptimizer(data, start, float(np.median(depths)), traits.fits_processing)
            self._trainable |= {"appearance": self._exposure} if config.appearance else {}
            if config.appearance and self._exposure.processing is not None:
                self._trainable["processing"] = self._exposure.processing
        if fits_motion:
            self._trainable["motion"] = self._motion = MotionOptimizer(
                data, self._held_out, run.project.readout, start.motions, float(np.median(depths))
            )
        for name, part in self._trainable.items():
            part.tensor.requires_grad_().grad = self._grads[name] = torch.zeros_like(part.tensor)

    def attach_to(self, batch: Batch) -> Batch:
        if self._poses is None and self._exposure is None and self._motion is None:
            return batch
        poses, motions = (None if part is None else part.tensor for part in (self._poses, self._motion))
        steps = [replace(step, poses=poses, motions=motions, exposure=self._exposure) for step in batch.steps]
        return replace(batch, steps=steps)

    def step(self, batch: Batch) -> None:
        """Call this after the backward passes. Several ranks never accumulate, since their states would then differ."""
        step, single = batch.first, len(batch.steps) == batch.comm.size == 1
        period = min(max(int(step.expected_steps / _TARGET_UPDATES), _MIN_PERIOD), self._max_period)
        if not self._trainable or (single and (step.number + 1) % period):
            return
        batch.comm.all_reduce(list(self._grads.values()))
        for name, grad in (self._earlier_grads() if self._pipelined and single else self._grads).items():
            self._trainable[name].step(grad.cpu().numpy().astype(np.float64), step.fraction)
            self._trainable[name].copy_to_device()
        self.zero_grad()
        if isinstance(processing := self._trainable.get("processing"), ProcessingOptimizer):
            processing.choose_parts_if_due(batch, self._trainer.model, self.corrections)

    def _earlier_grads(self) -> dict[str, Tensor]:
        """Start to copy this period's gradients from the GPU, and return those of the period before.

        So the GPU always has steps queued. A step takes one photo, whose next turn seldom comes before its update.
        """
        copies = {
            name: torch.empty(grad.shape, device="cpu", pin_memory=True).copy_(grad, non_blocking=True)
            for name, grad in self._grads.items()
        }
        stream = torch.cuda.current_stream(next(iter(self._grads.values())).device)
        earlier, self._in_flight = self._in_flight, (copies, stream.record_event())
        if earlier is None:
            return {}
        earlier[1].synchronize()
        return earlier[0]

    def zero_grad(self) -> None:
        for grad in self._grads.values():
            grad.zero_()

    def corrections(self) -> Corrections:
        """Those of the held-out views are interpolated from the training views, without a look at their photos.

        They include the trainer's transient masks, so that a moving shadow is not taken for a change of light.
        """
        names = [*self._names, *(view.name for view in self._held_out)]
        others = np.reshape([view.camera.pose for view in self._held_out], (-1, 4, 4))
        transients = self._trainer.transient_masks() if isinstance(self._trainer, FindsTransients) else {}
        found = replace(Corrections.none(), transients=transients)
        if (poses := self._poses) is not None:
            found = replace(found, twists=dict(zip(names, [*poses.twists, *poses.twists_at(others)], strict=True)))
        if self._exposure is not None:
            found = self._exposure.added_to(found, self._held_out)
        if self._motion is not None:
            found = replace(found, motions=dict(zip(names, self._motion.motions(), strict=True)))
        return found

    def state(self) -> dict[str, Tensor]:
        """These tensors share memory with the optimizer. With `Run.corrections`, they are all that resuming needs."""
        state = {f"{name}.gradient": grad for name, grad in self._grads.items()}
        for part in (self._poses, self._exposure, self._motion):
            if part is not None:
                state |= {name: torch.from_numpy(values) for name, values in part.state().items()}
        return state

    def load_state(self, state: dict[str, Tensor]) -> None:
        for name, values in self.state().items():
            if name.startswith("processing.") and name not in state:  # The checkpoint is from version 0.1.0.
                continue
            if state[name].shape != values.shape:
                raise ValueError(f"{name} has the wrong shape")
            values.copy_(state[name])
        for part in (self._poses, self._exposure, self._motion, self._exposure and self._exposure.processing):
            if part is not None:
                part.copy_to_device()
