"""A video's readout time is found by rolling shutter bundle adjustment (Hedborg et al. 2012), with measured velocities.

COLMAP assumes a global shutter, so the shear of the frames bends its scene, its cameras and its lens. The optical flow
of each observation is known here from the adjacent frames, which makes its shear linear in the readout.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from nvs import progress
from nvs.capture.shots import Capture
from nvs.capture.velocities import measure_velocity, twist_jacobian
from nvs.formats.cameras.colmap import ModelImage
from nvs.geometry.lens import Lens
from nvs.geometry.se3 import apply_twists

# A readout must explain the first share of the loss while the points stand still, and the second once they have moved
# too. A stabilized video gives under 0.001 for the first, and a slow walk with a Kinect 0.02 and 0.09.
_MIN_SHARE, _MIN_GAIN = 0.005, 0.02
_ROBUST_SCALE = 1.0  # pixels, of the Cauchy loss
_MAX_ITERATIONS, _TOLERANCE = 10, 1e-3
_DAMPING = 1e-6  # Levenberg-Marquardt's at the start, which also fixes the gauge
_STEP = 1e-6  # for the derivatives by the lens
_SAMPLED_FRAMES = 60  # tell whether there is any shear
# The adjustment's memory grows with its observations, so on a long walk each frame chooses only some points for it.
_OBSERVATIONS, _MIN_FRAME_POINTS = 200_000, 50
_POINT_ITERATIONS = 5


@dataclass(frozen=True, eq=False)
class _Bundle:
    images: list[ModelImage]
    flows: list[np.ndarray]  # [K, 2] each: the observations' pixels in a second
    points: np.ndarray  # [N, 3]
    readout: np.ndarray  # [2]; see nvs.geometry.shutter

    def linearized(self, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return an image's residuals [K, 2], Jacobians by its twist [K, 2, 6] and the readout [K, 2, 2], and rays."""
        image = self.images[index]
        plane, by_twist = twist_jacobian(image.lens, image.pose, self.points[image.point_indices])
        by_readout = self.flows[index][:, :, None] * plane[:, None]
        return image.pixels - image.lens.pixels(plane) - by_readout @ self.readout, by_twist, by_readout, plane

    @cached_property
    def errors(self) -> np.ndarray:
        """The length of each observation's residual."""
        return np.concatenate([np.linalg.norm(self.linearized(index)[0], axis=1) for index in range(len(self.images))])

    @property
    def loss(self) -> float:
        return float(np.log1p((self.errors / _ROBUST_SCALE) ** 2).sum())


def adjust_for_rolling_shutter(capture: Capture) -> None:
    """If the frames are sheared, find their readout, and refine the cameras, the lens and the points along with it."""
    model, shots = capture.estimated, {shot.name: shot for shot in capture.shots}
    if model is None or not capture.videos or any(image.lens.is_panorama for image in model.images):
        return

    @cache
    def flow(index: int) -> np.ndarray:
        image = model.images[index]
        velocity = measure_velocity(shots[image.name], image, model.points)
        jacobian = twist_jacobian(image.lens, image.pose, model.points[image.point_indices])[1]
        return jacobian @ (np.zeros(6) if velocity is None else velocity)

    def bundle_of(stride: int) -> _Bundle:
        flows = [flow(index) for index in range(0, len(model.images), stride)]
        return _Bundle(model.images[::stride], flows, model.points, np.zeros(2))

    with progress.task("Measuring rolling shutter"):
        if _explained_share(bundle_of(len(model.images) // _SAMPLED_FRAMES + 1)) < _MIN_SHARE:
            return
        start = bundle_of(1)
        if (bundle := _adjusted_on_a_sample(start)).loss > (1 - _MIN_GAIN) * start.loss:
            return
    observed = np.concatenate([image.point_indices for image in bundle.images])
    errors = np.bincount(observed, bundle.errors, len(model.points)) / np.bincount(
        observed, None, len(model.points)
    ).clip(1)
    capture.estimated = replace(model, images=bundle.images, points=bundle.points, errors=errors)
    capture.points, capture.readout, capture.reprojection_error = bundle.points, bundle.readout, float(errors.mean())
    images = {image.name: image for image in bundle.images}
    for index, shot in enumerate(capture.shots):
        image = images[shot.name]
        capture.shots[index] = replace(shot, lens=image.lens.resized(*shot.size), pose=image.pose)
        capture.stats[shot.name] = replace(capture.stats[shot.name], error=float(errors[image.point_indices].mean()))
    lens = bundle.images[0].lens
    seconds = np.abs(bundle.readout) @ (lens.width / lens.fx, lens.height / lens.fy)
    progress.note(f"The video has a rolling shutter, which takes {1000 * seconds:.0f} ms to read a frame.")


def _explained_share(bundle: _Bundle) -> float:
    """Return the share of the weighted squared residuals that a readout explains, if only the poses move with it."""
    rows = []
    for index in range(len(bundle.images)):
        residuals, by_twist, by_readout, _ = bundle.linearized(index)
        weighted = (np.dstack([by_twist, by_readout, residuals]) * _weights(residuals)).reshape(-1, 9)
        rows.append(weighted[:, 6:] - weighted[:, :6] @ np.linalg.lstsq(weighted[:, :6], weighted[:, 6:])[0])
    by_readout, residuals = np.split(np.vstack(rows), [2], 1)
    return float(np.sum((by_readout @ np.linalg.lstsq(by_readout, residuals)[0]) ** 2) / (np.sum(residuals**2) + 1e-30))


def _weights(residuals: np.ndarray) -> np.ndarray:
    """Return the roots [K, 1, 1] of the Cauchy loss's weights."""
    return (1 + np.sum(residuals**2, 1) / _ROBUST_SCALE**2)[:, None, None] ** -0.5


def _adjusted_on_a_sample(bundle: _Bundle) -> _Bundle:
    """Adjust the cameras with some of the points, and then all points with the cameras held still."""
    count = max(_OBSERVATIONS // len(bundle.images), _MIN_FRAME_POINTS)
    if all(len(image.point_indices) <= count for image in bundle.images):
        return _adjusted(bundle)
    # All frames rank the points alike, so neighbours choose the same ones, and a frame with few keeps them all.
    ranks, chosen = np.random.default_rng(0).permutation(len(bundle.points)), np.zeros(len(bundle.points), bool)
    for image in bundle.images:
        chosen[image.point_indices[np.argsort(ranks[image.point_indices])[:count]]] = True
    images, flows = [], []
    for image, flow in zip(bundle.images, bundle.flows, strict=True):
        kept = chosen[image.point_indices]
        images.append(replace(image, pixels=image.pixels[kept], point_indices=image.point_indices[kept]))
        flows.append(flow[kept])
    found = _adjusted(replace(bundle, images=images, flows=flows))
    images = [replace(own, pose=new.pose, lens=new.lens) for own, new in zip(bundle.images, found.images, strict=True)]
    bundle = replace(found, images=images, flows=bundle.flows)
    for _ in range(_POINT_ITERATIONS):
        bundle = replace(bundle, points=bundle.points + _point_moves(bundle))
    return bundle


def _point_moves(bundle: _Bundle) -> np.ndarray:
    """Return a Gauss-Newton step [N, 3] for each point by itself."""
    sums = np.zeros((len(bundle.points), 3, 4))  # the normal equations, with their right sides
    for index, image in enumerate(bundle.images):
        residuals, by_twist, _, _ = bundle.linearized(index)
        rows = np.dstack([_by_point(by_twist, image), residuals]) * _weights(residuals)
        np.add.at(sums, image.point_indices, rows[..., :3].swapaxes(1, 2) @ rows)
    return np.linalg.solve(sums[..., :3] * (1 + _DAMPING * np.eye(3)) + 1e-9 * np.eye(3), sums[..., 3:])[..., 0]


def _by_point(by_twist: np.ndarray, image: ModelImage) -> np.ndarray:
    """Return the Jacobians [K, 2, 3] by the points, whose moves look like opposite ones of the camera."""
    return -by_twist[..., 3:] @ image.pose[:3, :3].T


def _adjusted(bundle: _Bundle) -> _Bundle:
    damping = _DAMPING
    for _ in range(_MAX_ITERATIONS):
        if not (stepped := _stepped(bundle, damping)).loss < bundle.loss:
            damping *= 30
        elif stepped.loss > (1 - _TOLERANCE) * bundle.loss:
            return stepped
        else:
            bundle = stepped
    return bundle


def _stepped(bundle: _Bundle, damping: float) -> _Bundle:
    """Take a Levenberg-Marquardt step. The cameras' unknowns are the twists, the readout and each lens's terms."""
    count, points = len(bundle.images), len(bundle.points)
    terms, size = {}, 6 * count + 2
    for lens in dict.fromkeys(image.lens for image in bundle.images):
        terms[lens] = size + np.arange(1 + len(lens.coefficients))
        size += len(terms[lens])
    by_cameras, by_points, errors = [], [], []
    for index, image in enumerate(bundle.images):
        residuals, by_twist, by_readout, plane = bundle.linearized(index)
        lens, weights = image.lens, _weights(residuals)
        by_lens = [_changed(lens, step).pixels(plane) - lens.pixels(plane) for step in np.eye(len(terms[lens])) * _STEP]
        columns = np.concatenate([6 * index + np.arange(6), 6 * count + np.arange(2), terms[lens]])
        by_cameras.append(_rows(np.dstack([by_twist, by_readout, np.dstack(by_lens) / _STEP]) * weights, columns, size))
        columns = 3 * image.point_indices[:, None, None] + np.arange(3)
        by_points.append(_rows(_by_point(by_twist, image) * weights, columns, 3 * points))
        errors.append((residuals * weights[..., 0]).ravel())
    changes, moves = _solve(sparse.vstack(by_cameras), sparse.vstack(by_points), np.concatenate(errors), damping)
    images = [
        replace(image, pose=apply_twists(image.pose, twist), lens=_changed(image.lens, changes[terms[image.lens]]))
        for image, twist in zip(bundle.images, changes[: 6 * count].reshape(-1, 6), strict=True)
    ]
    return _Bundle(images, bundle.flows, bundle.points + moves, bundle.readout + changes[6 * count :][:2])


def _changed(lens: Lens, changes: np.ndarray) -> Lens:
    """The changes are of the focal length's logarithm, and then of the distortion's coefficients."""
    factor, coefficients = float(np.exp(changes[0])), tuple((lens.coefficients + changes[1:]).tolist())
    return replace(lens, fx=lens.fx * factor, fy=lens.fy * factor, coefficients=coefficients)


def _rows(values: np.ndarray, columns: np.ndarray, width: int) -> sparse.csr_array:
    """Return the matrix [2 K, width] that has the `values` [K, 2, C] in the `columns`, which broadcast to them."""
    starts = np.arange(0, values.size + 1, values.shape[2])
    return sparse.csr_array(
        (values.ravel(), np.broadcast_to(columns, values.shape).ravel(), starts), (len(starts) - 1, width)
    )


def _solve(
    by_cameras: sparse.csr_array, by_points: sparse.csr_array, errors: np.ndarray, damping: float
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the damped normal equations by the Schur complement. Return the cameras' changes and the points' [N, 3]."""
    cameras, points = (
        normal + sparse.diags_array(damping * normal.diagonal() + 1e-9)
        for normal in (by_cameras.T @ by_cameras, by_points.T @ by_points)
    )
    inverse, coupling = points.tobsr((3, 3)), by_cameras.T @ by_points
    inverse.data = np.linalg.inv(inverse.data)
    eliminated, point_errors = coupling @ inverse.tocsr(), by_points.T @ errors
    reduced = (cameras - eliminated @ coupling.T).tocsc()
    changes = spsolve(reduced, by_cameras.T @ errors - eliminated @ point_errors, "MMD_AT_PLUS_A")
    return changes, (inverse @ (point_errors - coupling.T @ changes)).reshape(-1, 3)
