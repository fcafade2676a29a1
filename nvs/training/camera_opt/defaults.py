"""Deciding whether a capture needs its poses or exposures corrected, from SIFT matches in a few pairs of photos."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np
import torch
from scipy.spatial import KDTree

from nvs.capture.sift import detect_sift, fundamental_inliers
from nvs.geometry.camera import Camera
from nvs.geometry.epipolar import unit
from nvs.geometry.focus import typical_depths
from nvs.geometry.view_selection import pose_embedding
from nvs.models.method import TrainingSet
from nvs.project.directory import Project
from nvs.project.views import View
from nvs.training.camera_opt.exposure import stated_log_gains

# Fitting what is right already only adds noise. Bundle-adjusted poses measure 0.1 to 0.2 pixels, and photos with
# one exposure 0.003 to 0.006.
_MAX_EPIPOLAR_ERROR, _MAX_BRIGHTNESS_ERROR = 1.0, 0.01
_PAIRS, _MIN_PAIRS = 8, 2
_FEATURES, _MIN_MATCHES = 600, 20
_LONG_SIDE = 480  # pixels; features are found, and errors given, at this size


class _Features(NamedTuple):
    camera: Camera
    pixels: np.ndarray  # [N, 2]
    descriptors: np.ndarray  # [N, 128]
    log_brightness: np.ndarray  # [N], around each


def choose_corrections(
    project: Project, data: TrainingSet, refine_poses: bool | None, appearance: bool | None
) -> tuple[bool, bool]:
    """Fill in what is None: each correction is on if the training photos disagree in that respect."""
    source = project.manifest.get("source")
    is_rendered = isinstance(source, dict) and source.get("kind") == "blender"  # its highlights would pass for exposure
    epipolar = brightness = 0.0
    if None in (refine_poses, appearance) and not is_rendered:
        epipolar, brightness = _disagreement(data.photos.views, data.points)
        # The few pairs can miss a change of exposure that EXIF states.
        brightness = max(brightness, float(stated_log_gains(data.photos.views, data.photos.views).std()))
    return (
        epipolar > _MAX_EPIPOLAR_ERROR if refine_poses is None else refine_poses,
        brightness > _MAX_BRIGHTNESS_ERROR if appearance is None else appearance,
    )


def _disagreement(views: Sequence[View], points: np.ndarray) -> tuple[float, float]:
    """Return what `_compare` typically gives for neighbouring photos, or zeros if too few of them match."""
    if len(views) < 3:
        return 0, 0
    depth = float(np.median(typical_depths([view.camera for view in views], points)))
    embedded = pose_embedding(np.stack([view.camera.pose for view in views]), depth)
    firsts = np.unique(np.linspace(0, len(views), _PAIRS, endpoint=False).astype(int))
    seconds = KDTree(embedded).query(embedded[firsts], 3)[1][:, 2]  # the very nearest may be all but the same photo
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        found = list(pool.map(_features, [views[index] for index in (*firsts, *seconds)]))
    pairs = np.array([pair for pair in map(_compare, found[: len(firsts)], found[len(firsts) :]) if pair])
    return (float(np.median(pairs[:, 0])), float(np.mean(pairs[:, 1]))) if len(pairs) >= _MIN_PAIRS else (0, 0)


def _features(view: View) -> _Features:
    camera = view.camera.fitted(_LONG_SIDE)
    image, mask = view.read_picture(), view.read_mask()
    solid = image[..., 3] == 255 if image.shape[2] == 4 else np.ones(image.shape[:2], bool)
    layers = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), 255 * (solid if mask is None else solid & mask).astype(np.uint8)
    gray, kept = (cv2.resize(layer, (camera.width, camera.height), interpolation=cv2.INTER_AREA) for layer in layers)
    pixels, descriptors = detect_sift(gray, (kept == 255).astype(np.uint8), _FEATURES, sort=False)
    x, y = pixels.astype(int).T
    return _Features(camera, pixels, descriptors, np.log(cv2.GaussianBlur(gray + np.float32(1), (0, 0), 2)[y, x]))


def _compare(one: _Features, other: _Features) -> tuple[float, float] | None:
    """Return the median epipolar error of the matches in pixels, and the size of their median log brightness ratio."""
    if min(len(one.pixels), len(other.pixels)) < _MIN_MATCHES:
        return None
    # The thresholds were measured with Lowe's plain ratio test. Stricter matching would change some captures' defaults.
    nearest = cv2.BFMatcher().knnMatch(one.descriptors, other.descriptors, 2)
    kept = [(best.queryIdx, best.trainIdx) for best, second in nearest if best.distance < 0.75 * second.distance]
    here, there = np.array(kept, int).reshape(-1, 2).T
    # Whatever the poses are, true matches fit some fundamental matrix.
    if not (inliers := fundamental_inliers(one.pixels[here], other.pixels[there], 1.0, _MIN_MATCHES)).any():
        return None
    here, there = here[inliers], there[inliers]
    rays, other_rays = one.camera.directions(one.pixels[here]), other.camera.directions(other.pixels[there])
    baseline = other.camera.position - one.camera.position
    if baseline.any():  # the angle out of the epipolar plane
        angles = np.abs(np.sum(unit(np.cross(baseline, rays)) * unit(other_rays), 1))
    else:
        angles = np.linalg.norm(unit(rays) - unit(other_rays), axis=1)
    focal = other.camera.fx * _LONG_SIDE / max(other.camera.width, other.camera.height)
    log_ratios = one.log_brightness[here] - other.log_brightness[there]
    return float(np.median(angles) * focal), abs(float(np.median(log_ratios)))
