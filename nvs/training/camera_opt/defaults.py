"""Which corrections a capture gets when the user does not say.

How well a few pairs of neighbouring training photos agree with their poses, and with each other's brightness.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import pose_embedding
from nvs.models.method import TrainingSet
from nvs.project.directory import Project
from nvs.project.views import View

# Fitting what is right already only adds noise. Bundle-adjusted poses measure 0.1 to 0.2 pixels, and photos with
# one exposure 0.003 to 0.006.
_MOST_PIXELS = 1.0
_MOST_BRIGHTNESS = 0.01


def choose_corrections(
    project: Project, data: TrainingSet, refine_poses: bool | None, appearance: bool | None
) -> tuple[bool, bool]:
    """Fill in what is None: each is on if the training photos disagree in that respect."""
    source = project.manifest.get("source")
    is_rendered = isinstance(source, dict) and source.get("kind") == "blender"  # its highlights would pass for exposure
    found = None
    if None in (refine_poses, appearance) and not is_rendered:
        views = data.photos.views
        depths = typical_depths([view.camera for view in views], data.points)
        found = measure_disagreement(views, float(np.median(depths)))
    if refine_poses is None:
        refine_poses = found is not None and found.pixels > _MOST_PIXELS
    if appearance is None:
        appearance = found is not None and found.brightness > _MOST_BRIGHTNESS
    return bool(refine_poses), bool(appearance)


_PAIRS = 8
_LONG_SIDE = 480  # pixels; errors are given at this size
_FEATURES = 600
_RATIO = 0.75  # of the distances to a feature's best and second best match
_FEWEST_MATCHES = 20
_FEWEST_PAIRS = 2


@dataclass(frozen=True)
class Disagreement:
    pixels: float  # typically, from a match to where the poses allow it; the long side counts as 480
    brightness: float  # the typical size of the log of the ratio between two photos' values for the same point


@dataclass(frozen=True)
class _Features:
    camera: Camera
    pixels: np.ndarray  # [N, 2]
    descriptors: np.ndarray  # [N, 128]
    levels: np.ndarray  # [N]: the log of the brightness around each


def measure_disagreement(views: Sequence[View], depth: float) -> Disagreement | None:
    """None if too few photos match. `depth` is the scene's typical distance."""
    if len(views) < 3:
        return None
    spots = pose_embedding(np.stack([view.camera.pose for view in views]), depth)
    firsts = np.unique(np.linspace(0, len(views), _PAIRS, endpoint=False).astype(int))
    seconds = KDTree(spots).query(spots[firsts], 3)[1][:, 2]  # the nearest may be all but the same photo
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = list(pool.map(_features, [views[index] for index in (*firsts, *seconds)]))
    pairs = [pair for pair in map(_compare, found[: len(firsts)], found[len(firsts) :]) if pair is not None]
    if len(pairs) < _FEWEST_PAIRS:
        return None
    pixels, brightness = np.transpose(pairs)
    return Disagreement(float(np.median(pixels)), float(np.mean(brightness)))


def _features(view: View) -> _Features:
    camera = view.camera.scaled(min(1, _LONG_SIDE / max(view.camera.width, view.camera.height)))
    picture, mask = view.read_picture(), view.read_mask()
    solid = picture[..., 3] == 255 if picture.shape[2] == 4 else np.ones(picture.shape[:2], bool)
    planes = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), 255 * (solid if mask is None else solid & mask).astype(np.uint8)
    grey, kept = (cv2.resize(plane, (camera.width, camera.height), interpolation=cv2.INTER_AREA) for plane in planes)
    sift = cv2.SIFT.create(_FEATURES, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(grey, (kept == 255).astype(np.uint8))
    pixels = np.reshape([keypoint.pt for keypoint in keypoints], (-1, 2)) + 0.5
    x, y = pixels.astype(int).T
    return _Features(camera, pixels, descriptors, np.log(cv2.GaussianBlur(grey + np.float32(1), (0, 0), 2)[y, x]))


def _compare(one: _Features, other: _Features) -> tuple[float, float] | None:
    if min(len(one.pixels), len(other.pixels)) < _FEWEST_MATCHES:
        return None
    candidates = cv2.BFMatcher().knnMatch(one.descriptors, other.descriptors, 2)
    matches = [
        (best.queryIdx, best.trainIdx) for best, second in candidates if best.distance < _RATIO * second.distance
    ]
    if len(matches) < _FEWEST_MATCHES:
        return None
    here, there = np.transpose(matches)
    # Whatever the poses are, true matches fit some pair of cameras.
    _, fits = cv2.findFundamentalMat(one.pixels[here], other.pixels[there], cv2.FM_RANSAC, 1.0, 0.99)
    if fits is None or fits.sum() < max(_FEWEST_MATCHES, len(matches) / 2):
        return None
    here, there = here[fits.ravel() > 0], there[fits.ravel() > 0]

    rays, other_rays = one.camera.directions(one.pixels[here]), other.camera.directions(other.pixels[there])
    baseline = other.camera.position - one.camera.position
    if baseline.any():  # the angle out of the plane that holds both cameras and the first ray
        angles = np.abs(np.sum(_unit(np.cross(baseline, rays)) * _unit(other_rays), 1))
    else:
        angles = np.linalg.norm(_unit(rays) - _unit(other_rays), axis=1)
    focal = other.camera.fx * _LONG_SIDE / max(other.camera.width, other.camera.height)
    return float(np.median(angles) * focal), abs(float(np.median(one.levels[here] - other.levels[there])))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-300)
