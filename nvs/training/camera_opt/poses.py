"""Refining the training photos' poses."""

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.se3 import apply_twists, gauge_twists, pixel_jacobian, twist_gradient
from nvs.geometry.view_selection import interpolate_from_neighbours
from nvs.models.method import TrainingSet
from nvs.training.camera_opt.rprop_adam import RpropAdam, StepSizes

# In shares of the picture's long side.
_STRIDES = StepSizes(first=5e-4, longest=6e-3, last=1e-4, shortest=1e-5, growth=1.3, shrinkage=0.6)
# Without poses to start from, cameras have far to go by faint and noisy gradients, which would shrink those to nothing.
_SEARCHING = StepSizes(first=3e-3, longest=3e-3, last=2e-4, shortest=1e-5, growth=1.0, shrinkage=1.0)
_WARM_UP = 0.01  # of the budget; until then the model is too vague to place a camera
_DAMPING = 0.05  # no twist counts as moving the picture less than this share of what a pan does
_MOST_POINTS, _FEWEST_POINTS = 2000, 20


class PoseOptimizer:
    """One twist for each view, in coordinates where every unit step moves that view's picture equally far.

    In plain coordinates a pan and a sidestep look nearly alike, and their difference, a turn about the subject, would
    take thousands of updates to find.
    """

    def __init__(self, data: TrainingSet, twists: np.ndarray, depths: np.ndarray, searching: bool) -> None:
        """Start at `twists` [views, 6]. `depths` [views] are typical ones, for views that see too few points."""
        views, points, strides = data.photos.views, data.points, _SEARCHING if searching else _STRIDES
        self._given = np.stack([view.camera.pose for view in views])
        self._depth = float(np.median(depths))
        points = points[:: len(points) // _MOST_POINTS + 1]
        self._units = np.stack([_units(view.camera, points, depth) for view, depth in zip(views, depths, strict=True)])
        frame = np.linalg.solve(self._units, gauge_twists(self._given)).reshape(-1, 7)
        directions, strengths, _ = np.linalg.svd(frame, full_matrices=False)
        self._frame = directions[:, strengths > 1e-9 * strengths[0]]  # [6 views, up to 7], orthonormal
        self.descent = RpropAdam(np.linalg.solve(self._units, twists[..., None])[..., 0], strides)
        self.tensor = torch.empty(len(views), 4, 4, device=data.device)  # the poses, for the learner
        self.publish()

    @property
    def twists(self) -> np.ndarray:
        return np.einsum("vij,vj->vi", self._units, self.descent.values)

    def twists_at(self, poses: np.ndarray) -> np.ndarray:
        """[N, 6] for cameras that took no part. Where the scene has bent, they follow the training cameras nearby."""
        usual = self._units.mean(0)
        values = np.linalg.solve(usual, self.twists.T).T
        return interpolate_from_neighbours(self._given, values, poses, self._depth) @ usual.T

    def update(self, d_poses: np.ndarray, fraction: float) -> None:
        if fraction < _WARM_UP:
            return
        self.descent.step(np.einsum("vij,vi->vj", self._units, twist_gradient(self._poses, d_poses)), fraction)
        # The photos cannot tell if all cameras and the scene move as one. Forbidding it keeps the project's frame.
        values = self.descent.values
        values -= (self._frame @ (values.ravel() @ self._frame)).reshape(-1, 6)

    def publish(self) -> None:
        self._poses = apply_twists(self._given, self.twists)
        self.tensor.detach().copy_(torch.from_numpy(self._poses.astype(np.float32)))


def _units(camera: Camera, points: np.ndarray, depth: float) -> np.ndarray:
    """[6, 6]: its columns are twists that move the picture in unrelated ways, each by its long side, to first order."""
    pixels, depths = camera.project(points[camera.sees(points)])
    if len(depths) < _FEWEST_POINTS:
        across, down, farness = np.reshape(np.meshgrid([0.2, 0.5, 0.8], [0.2, 0.5, 0.8], [0.8, 1, 1.25]), (3, -1))
        pixels, depths = np.column_stack([across * camera.width, down * camera.height]), depth * farness
    scale = np.array([1, 1, 1, depth, depth, depth])
    motion = pixel_jacobian(camera, pixels, np.maximum(depths, depth / 3)).reshape(-1, 6) * scale
    metric = motion.T @ motion / len(depths) + np.eye(6) * (_DAMPING * camera.fx) ** 2
    strengths, axes = np.linalg.eigh(metric)
    return scale[:, None] * (axes / np.sqrt(strengths)) @ axes.T * max(camera.width, camera.height)
