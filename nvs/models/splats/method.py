"""The method `splat` is 3D Gaussian splatting (Kerbl et al. 2023), anti-aliased, on a short schedule under a cap."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from nvs.kernels.selftest.splats import compile_splat_kernels
from nvs.models.init.survey import survey_scene
from nvs.models.method import Method, TrainingSet, Traits, default_budget_seconds
from nvs.models.splats.config import SplatConfig, max_splats_in_memory
from nvs.models.splats.densify import prune_to
from nvs.models.splats.depth_prior import DepthPrior
from nvs.models.splats.init import initial_splats
from nvs.models.splats.model import SplatModel
from nvs.models.splats.trainer import SplatTrainer

_INITIAL_CAP_STEPS = 300  # training starts with no more splats than so short a run would end with
_GPU_STEPS_SCALE = 1.5  # over the square root of the capture's detail
_MIN_GPU_STEPS, _MAX_GPU_STEPS = 15_000, 30_000  # about what a CPU's default takes, and the length in Kerbl et al.
_MIN_GPU_EPOCHS = 20


@dataclass(frozen=True)
class Splat(SplatConfig, Method):
    name: ClassVar[str] = "splat"
    purpose: ClassVar[str] = "3D Gaussians; by far the fastest to train and to render, so start here"
    traits: ClassVar[Traits] = Traits(fits_processing=True, one_photo_per_step=True, kernels="splats")

    def default_seconds(self, data: TrainingSet) -> float:
        seconds = max(70, 3.1e-6 * data.useful_detail(SplatConfig.min_detail))
        return default_budget_seconds(data, 2 * seconds if self.ncc_weight else seconds)

    def default_gpu_steps(self, data: TrainingSet) -> int:
        """The cap on splats follows from the detail and the steps, so it is the same on every card too."""
        steps = _GPU_STEPS_SCALE * math.sqrt(data.useful_detail(SplatConfig.min_detail))
        return int(round(max(min(steps, _MAX_GPU_STEPS), _MIN_GPU_STEPS, _MIN_GPU_EPOCHS * len(data.photos)), -2))

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> SplatTrainer:
        compile_splat_kernels(data.device)
        count = self.max_splats or min(self.cap(data, _INITIAL_CAP_STEPS), max_splats_in_memory(data))
        rng = np.random.default_rng(seed)
        survey = survey_scene(data, count, rng)
        if parent is None:
            model = initial_splats(data, survey, count, rng)
        else:
            model = self.load(parent)
            if self.max_splats is not None:
                model.table = prune_to(model.table, self.max_splats)
        prior = DepthPrior.of(data, survey, model, rng)
        return SplatTrainer(self, data, model, warm_start=parent is not None, prior=prior)

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> SplatTrainer:
        compile_splat_kernels(data.device)
        model = SplatModel.from_tensors(state, state["table"])
        return SplatTrainer(self, data, model, state=state, prior=DepthPrior.from_tensors(state))

    def load(self, tensors: dict[str, Tensor]) -> SplatModel:
        return SplatModel.from_tensors(tensors)
