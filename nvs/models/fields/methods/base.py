"""These base classes start, resume and load whatever field a method composes."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.models.base import WHITE, Model
from nvs.models.fields import migration
from nvs.models.fields.config import FieldConfig
from nvs.models.fields.model import FieldModel, FieldParts
from nvs.models.fields.pixel_pool import PixelPool
from nvs.models.fields.samplers import occupancy_grid
from nvs.models.fields.scene_box import SceneInfo, bounded_box, find_ndc_transform, unbounded_box
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.fields.visual_hull import visual_hull
from nvs.models.init.dense_points import dense_points
from nvs.models.init.points import points_and_background
from nvs.models.method import Method, TrainingSet, default_budget_seconds
from nvs.models.settings import Renames

BLUR_SETTINGS = "init_blur", "blur_until", "pose_blur_scale"


@dataclass(frozen=True)
class FieldMethod(FieldConfig, Method):
    model_class: ClassVar[type[FieldModel]] = FieldModel
    trainer_class: ClassVar[type[FieldTrainer]] = FieldTrainer
    budget_scale: ClassVar[float] = 0.06  # default seconds on two cores, over the root of the capture's pixels
    renamed_settings: ClassVar[Renames] = migration.SETTINGS
    renamed_tensors: ClassVar[Renames] = migration.TENSORS

    def compose(self, scene: SceneInfo, generator: torch.Generator) -> FieldParts:
        """Make the parts on the CPU, with all randomness from `generator`."""
        raise NotImplementedError

    def default_seconds(self, data: TrainingSet) -> float:
        return default_budget_seconds(data, self.budget_scale * math.sqrt(data.useful_pixels()))

    def ignored_settings(self, model: Model) -> dict[str, str]:
        ignored = super().ignored_settings(model)
        if self.num_rays:
            ignored |= dict.fromkeys(("samples_per_step", "samples_double_after"), "num_rays is set")
        if not self.depth_weight:
            ignored |= dict.fromkeys(("depth_until", "dense_depth"), "depth_weight is 0")
        if not (self.normal_weight or self.ncc_weight):
            ignored["geometry_loss_from"] = "normal_weight and ncc_weight are 0"
        if cast(FieldModel, model).box.bounded:
            ignored |= dict.fromkeys(("box_share", "near_scale"), "this capture's box comes from its silhouettes")
        return ignored

    def start(self, data: TrainingSet, seed: int, parent: dict[str, Tensor] | None) -> FieldTrainer:
        run_field_kernels(data.device)
        if parent is None:
            model = self.build_model(replace(self.fit_scene_box(data, seed), num_photos=len(data.photos)), seed)
        else:
            model = self.load(parent)
        return self.trainer_class(self, data, model.to(data.device), self._pixel_pool(data, seed))

    def resume(self, data: TrainingSet, state: dict[str, Tensor]) -> FieldTrainer:
        run_field_kernels(data.device)
        trainer = self.trainer_class(self, data, self.load(state), self._pixel_pool(data, *state["pool"].tolist()))
        trainer.load_state(state)
        return trainer

    def load(self, tensors: dict[str, Tensor]) -> FieldModel:
        model = self.build_model(SceneInfo.from_tensors(tensors), 0)
        for prefix, grid in model.grids().items():
            grid.resize_for({name: tensors[f"{prefix}.{name}"] for name in grid.state_dict()})
        for name, values in model.state_dict().items():
            stored = tensors[name]
            if (stored.shape, stored.dtype) != (values.shape, values.dtype) or not stored.isfinite().all():
                raise ValueError(f"{name} must be finite, {values.dtype} and {list(values.shape)}")
        model.load_state_dict({name: tensors[name] for name in model.state_dict()}, assign=True)
        return model.to(tensors["scene_box"].device)

    def build_model(self, scene: SceneInfo, seed: int) -> FieldModel:
        return self.model_class(scene, self.compose(scene, torch.Generator().manual_seed(seed)), self)

    def fit_scene_box(self, data: TrainingSet, seed: int) -> SceneInfo:
        """Fit the scene box: around an object if alpha outlines one, and otherwise as the middle of all space."""
        cameras = [view.camera for view in data.photos.views]
        points, background = points_and_background(data, seed)
        if data.has_alpha and (scene := self.fit_object_box(data, points)):
            return scene
        if data.has_alpha:
            progress.note("The photos do not outline one object from around it, so the field covers all of space.")
        box = unbounded_box(cameras, points, self.box_share, self.near_scale)
        return SceneInfo(box, background, ndc_transform=find_ndc_transform(cameras, box))

    def fit_object_box(self, data: TrainingSet, points: np.ndarray) -> SceneInfo | None:
        """Return None unless the photos outline an object. The `points` [N, 3] lie near its surface."""
        if (hull := visual_hull(data.photos, points, occupancy_grid.SIDE)) is None:
            return None
        box = bounded_box([view.camera for view in data.photos.views], hull.center, hull.radius)
        return SceneInfo(box, WHITE, torch.from_numpy(hull.cells))

    def _pixel_pool(self, data: TrainingSet, *state: int) -> PixelPool:
        if self.dense_depth and len(data.points):
            dense, _ = dense_points(data.photos, data.points, data.point_colors / 255)
            data = replace(data, points=np.concatenate([data.points, dense]))
        return PixelPool(data, self.multiscale_shares, *state)


@dataclass(frozen=True)
class PaperMethod(FieldMethod):
    """This turns off what `field` adds to training. It must come first among a method's bases.

    Such a method's defaults are its paper's sizes, and `small` gives those for a CPU.
    """

    num_rays: int | None = 4096
    multiscale_shares: tuple[float, float, float] = (0.0, 0.0, 0.0)
    init_blur: float = 1.0
    depth_weight: float = 0.0
