"""The method `mpi`: a few multiplane images among the photos, fitted to them. (Mildenhall et al. 2019 blend such.)"""

from dataclasses import dataclass, replace
from typing import ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.geometry.neighbours import places
from nvs.geometry.paths import most_varied
from nvs.geometry.poses import nearest_rotation, rigid
from nvs.kernels.field_trial import run_field_trial
from nvs.models.image_based.plane_learner import PlaneLearner, PlaneSchedule, plane_size
from nvs.models.image_based.planes import MultiplaneModel
from nvs.models.image_based.rig import Extent
from nvs.models.learning import TrainingSet, Traits
from nvs.models.usual_time import usual_seconds

_GPU_TEXELS = 3  # times as many; a checkpoint takes 56 bytes for each
_PHOTOS_A_STACK = 4  # at least
_MARGIN = 1.35  # how many times as wide as a photo a stack is


@dataclass(frozen=True)
class Mpi(PlaneSchedule):
    name: ClassVar[str] = "mpi"
    purpose: ClassVar[str] = "stacks of see-through planes; for photos that face one way (Zhou et al. 2018)"
    traits: ClassVar[Traits] = Traits()

    planes: int = 32
    texels: int = 12_000_000  # of all planes together, at most
    reach: float = 0.15  # from a stack to its farthest photo, in about radians
    most_stacks: int = 12

    def for_surfaces(self) -> NoReturn:
        raise NvsError(
            "mpi's planes lie at fixed depths, so there is no surface for --surface to refine. Leave it out."
        )

    def default_seconds(self, data: TrainingSet) -> float:
        return usual_seconds(data, 0.05)

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> PlaneLearner:
        run_field_trial(data.device)
        return PlaneLearner(self, data, self._foggy(data, seed) if parent is None else self.load(parent))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> PlaneLearner:
        run_field_trial(data.device)
        learner = PlaneLearner(self, data, self.load(state))
        learner.optimiser.moments["encoding"] = state["moments"]
        return learner

    def load(self, tensors: dict[str, Tensor]) -> MultiplaneModel:
        return MultiplaneModel.from_tensors(tensors)

    def _foggy(self, data: TrainingSet, seed: int) -> MultiplaneModel:
        """Grey, with every plane stopping an equal share of the light."""
        extent = Extent.of(data, seed)
        photos, poses = extent.photos.cameras, np.array([each.pose for each in extent.photos.cameras])
        centres = self._centres(poses, extent.photos.depth)
        focal = float(np.median([each.fx for each in photos]))
        spans = np.median([(each.width / each.fx, each.height / each.fy) for each in photos], 0)
        width, height = (_MARGIN * focal * spans).tolist()
        texels = self.texels * (1 if data.device.type == "cpu" else _GPU_TEXELS) / (self.planes * len(centres))
        full = Camera(round(width), round(height), focal, focal, round(width) / 2, round(height) / 2, centres[0])
        cameras = [full.scaled(min(1, (texels / (width * height)) ** 0.5)).at(pose) for pose in centres]
        nearness = np.array([np.linspace(*extent.nearness_range(camera)[::-1], self.planes) for camera in cameras])
        logits = torch.zeros(len(cameras), self.planes, *plane_size(cameras[0], 0), 4, device=data.device)
        logits[..., 3] = torch.logit(1 / torch.arange(self.planes, 0, -1, device=data.device), 0.01)[:, None, None]
        return MultiplaneModel(replace(extent.photos, cameras=cameras), logits.new_tensor(nearness), logits)

    def _centres(self, poses: np.ndarray, depth: float) -> np.ndarray:
        """[stacks, 4, 4]: the means of as few groups of the `poses` [N, 4, 4] as keep all within reach."""
        spots = places(poses, depth)
        for count in range(1, max(1, min(self.most_stacks, len(poses) // _PHOTOS_A_STACK)) + 1):
            means = spots[most_varied(poses, depth, count)]
            for _ in range(10):
                gaps = np.linalg.norm(spots[:, None] - means, axis=2)
                groups = [gaps.argmin(1) == group for group in np.unique(gaps.argmin(1))]
                means = np.array([spots[group].mean(0) for group in groups])
            if gaps.min(1).max() < self.reach:
                break
        if gaps.min(1).max() > 3 * self.reach:
            progress.note("These photos look in many directions, and mpi suits those that face one way. Try splat.")
        return np.array(
            [rigid(nearest_rotation(poses[group, :3, :3].mean(0)), poses[group, :3, 3].mean(0)) for group in groups]
        )
