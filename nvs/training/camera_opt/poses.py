"""Pose refinement by gradient descent on a twist in se(3) for each camera, as in BARF (Lin et al. 2021)."""

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.se3 import apply_twists, flow_samples, gauge_twists, pixel_jacobian, twist_gradient
from nvs.geometry.view_selection import interpolate_from_neighbours
from nvs.kernels.device_values import copy_into
from nvs.models.method import TrainingSet
from nvs.training.camera_opt.rprop_adam import RpropAdam, StepSizes

# The unit of these step sizes is the long side of the image.
_REFINING = StepSizes(initial=5e-4, max=6e-3, final_max=1e-4, min=1e-5, growth=1.3, shrinkage=0.6)
# Cameras without poses have far to go on weak and noisy gradients, which would shrink adaptive steps to nothing.
_FROM_SCRATCH = StepSizes(initial=3e-3, max=3e-3, final_max=2e-4, min=1e-5, growth=1.0, shrinkage=1.0)
_WARM_UP = 0.01  # of the budget; until then the model is too vague to place a camera
_DAMPING = 0.05  # no twist counts as moving the image less than this share of what a pan does


class PoseOptimizer:
    """The twists are preconditioned, so that a unit step in any direction moves the view's image equally far.

    In plain coordinates a pan and a sideways move look nearly alike, and their difference, a turn about the subject,
    would take thousands of updates to find.
    """

    def __init__(self, data: TrainingSet, twists: np.ndarray, depths: np.ndarray, from_scratch: bool) -> None:
        """Start at `twists` [views, 6]. The typical `depths` [views] serve the views that see too few points."""
        cameras, points = [view.camera for view in data.photos.views], data.points
        self._initial, self._depth = np.stack([camera.pose for camera in cameras]), float(np.median(depths))
        self._bases = np.stack(
            [flow_basis(camera, points, depth) for camera, depth in zip(cameras, depths, strict=True)]
        )
        gauge = np.linalg.solve(self._bases, gauge_twists(self._initial)).reshape(-1, 7)
        directions, singular, _ = np.linalg.svd(gauge, full_matrices=False)
        self._gauge = directions[:, singular > 1e-9 * singular[0]]  # [6 x views, up to 7], orthonormal
        values = np.linalg.solve(self._bases, twists[..., None])[..., 0]
        self._adam = RpropAdam(values, _FROM_SCRATCH if from_scratch else _REFINING)
        self.tensor = torch.empty(len(cameras), 4, 4, device=data.device)  # the poses, for the trainer
        self.copy_to_device()

    @property
    def twists(self) -> np.ndarray:
        return np.einsum("vij,vj->vi", self._bases, self._adam.values)

    def twists_at(self, poses: np.ndarray) -> np.ndarray:
        """Return [N, 6] for held-out cameras. Where the scene has bent, they follow the training cameras nearby."""
        basis = self._bases.mean(0)
        values = np.linalg.solve(basis, self.twists.T).T
        return interpolate_from_neighbours(self._initial, values, poses, self._depth) @ basis.T

    def step(self, grad: np.ndarray, fraction: float) -> None:
        if fraction < _WARM_UP:
            return
        self._adam.step(np.einsum("vij,vi->vj", self._bases, twist_gradient(self._poses, grad)), fraction)
        # The photos cannot tell if all cameras and the scene move as one. Fixing that gauge keeps the project's frame.
        self._adam.values -= (self._gauge @ (self._adam.values.ravel() @ self._gauge)).reshape(-1, 6)

    def copy_to_device(self) -> None:
        self._poses = apply_twists(self._initial, self.twists)
        copy_into(self.tensor, self._poses)

    def state(self) -> dict[str, np.ndarray]:
        return {"poses": self._adam.state}


def flow_basis(camera: Camera, points: np.ndarray, depth: float) -> np.ndarray:
    """Return [6, 6], whose columns are twists that cause orthogonal flows in the image, each of one long side."""
    pixels, depths = flow_samples(camera, points, depth)
    scale = np.array([1, 1, 1, depth, depth, depth])
    jacobian = pixel_jacobian(camera, pixels, depths).reshape(-1, 6) * scale
    metric = jacobian.T @ jacobian / len(depths) + np.eye(6) * (_DAMPING * camera.fx) ** 2
    eigenvalues, axes = np.linalg.eigh(metric)
    return scale[:, None] * (axes / np.sqrt(eigenvalues)) @ axes.T * max(camera.width, camera.height)
