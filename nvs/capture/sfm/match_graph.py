"""The match graph measures a model against the verified matches that it was made from.

A misplaced camera, or a displaced block of them, leaves the model's own reprojection error low, because the
observations that would show it are dropped. The verified matches that contradict it are still in the database.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap

from nvs.geometry.epipolar import angles_between, epipolar_errors, unit

MIN_MATCHES = 30  # for a pair to be trusted
_TOLERANCE = 0.008  # of the long side
_MIN_GAIN = 0.02  # in inliers, for one model to be clearly better than another
_STATIONARY = 0.002  # of the long side; a match that moves less is a watermark, a dashboard or a still background


@dataclass(frozen=True, eq=False)
class Keypoints:
    """The keypoints of one registered image."""

    pixels: np.ndarray  # [K, 2]
    rays: np.ndarray  # [K, 3], unit, in the camera's frame
    points: np.ndarray  # [K, 3]; NaN where the keypoint has no point that three images see
    tolerance: float  # radians


class MatchGraph:
    """The verified matches between all registered images, and how many of them are inliers of the model."""

    def __init__(self, model: pycolmap.Reconstruction, path: Path) -> None:
        self.model = model
        self.matches: dict[int, dict[int, np.ndarray]] = defaultdict(dict)  # [M, 2] keypoint indices, by image ids
        self._keypoints: dict[int, Keypoints] = {}
        pairs, _ = verified_pairs(path)
        with pycolmap.Database.open(path) as database:
            self._pixels = {each: database.read_keypoints(each)[:, :2].copy() for each in model.reg_image_ids()}
            for first, second in pairs.tolist():
                if first in self._pixels and second in self._pixels:
                    matches = database.read_two_view_geometry(first, second).inlier_matches
                    moves = self._pixels[first][matches[:, 0]] - self._pixels[second][matches[:, 1]]
                    moving = matches[np.linalg.norm(moves, axis=1) > _STATIONARY * _long_side(model.image(first))]
                    if len(moving):
                        self.matches[first][second], self.matches[second][first] = moving, moving[:, ::-1]

    def refresh(self) -> None:
        """Call this after the model's points or intrinsics have changed."""
        self._keypoints.clear()

    def keypoints(self, image_id: int) -> Keypoints:
        if image_id not in self._keypoints:
            image, pixels = self.model.image(image_id), self._pixels[image_id]
            points = np.full((len(pixels), 3), np.nan, np.float32)
            for index in image.get_observation_point2D_idxs():
                point = self.model.point3D(image.point2D(index).point3D_id)
                if point.track.length() > 2:  # A point of two images fits whatever poses they have.
                    points[index] = point.xyz
            rays = camera_rays(image.camera, pixels).astype(np.float32)
            self._keypoints[image_id] = Keypoints(pixels, rays, points, angular_tolerance(image.camera))
        return self._keypoints[image_id]

    def partners(self, image_id: int) -> list[int]:
        """Return the registered images that match this one, those with most matches first."""
        counts = {
            other: len(each) for other, each in self.matches[image_id].items() if self.model.image(other).has_pose
        }
        return sorted(counts, key=lambda other: -counts[other])

    def best_match_count(self, image_id: int) -> int:
        """Count the image's matches with its best registered partner."""
        return sum(len(self.matches[image_id][other]) for other in self.partners(image_id)[:1])

    def inliers(self, image_id: int, other_id: int, pose: pycolmap.Rigid3d | None = None) -> int:
        """Count the inliers of a pair, with the first image at `pose` (by default, at its own).

        Where the partner's keypoint has a point, that must reproject. Otherwise the two rays must meet.
        """
        own, theirs = self.matches[image_id][other_id].T
        pose = self.model.image(image_id).cam_from_world() if pose is None else pose
        keypoints, other = self.keypoints(image_id), self.keypoints(other_id)
        rays, centre = world_rays(pose, keypoints.rays[own])
        other_rays, other_centre = world_rays(self.model.image(other_id).cam_from_world(), other.rays[theirs])
        errors = angles_between(rays, other.points[theirs] - centre)
        errors = np.where(np.isnan(errors), epipolar_errors(rays, other_rays, other_centre - centre), errors)
        return int(np.count_nonzero(errors < max(keypoints.tolerance, other.tolerance)))

    def parallax(self, image_id: int, other_id: int) -> float:
        """Return the median triangulation angle of a pair's matches, in radians."""
        rays = [
            world_rays(self.model.image(each).cam_from_world(), self.keypoints(each).rays[indices])[0]
            for each, indices in zip((image_id, other_id), self.matches[image_id][other_id].T, strict=True)
        ]
        return float(np.median(np.nan_to_num(angles_between(*rays))))

    def inlier_ratio(self, image_id: int, pose: pycolmap.Rigid3d | None = None) -> float:
        """Return the share of inliers among an image's matches with registered images."""
        partners = self.partners(image_id)
        total = sum(len(self.matches[image_id][other]) for other in partners)
        return sum(self.inliers(image_id, other, pose) for other in partners) / total if total else 1.0

    def pairs(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the trusted pairs [P, 2] of registered images, their numbers of matches [P], and of inliers [P]."""
        rows = [
            (first, second, len(matches), min(self.inliers(first, second), self.inliers(second, first)))
            for first in self.model.reg_image_ids()
            for second in self.partners(first)
            if first < second and len(matches := self.matches[first][second]) >= MIN_MATCHES
        ]
        table = np.array(rows, int).reshape(-1, 4)
        return table[:, :2], table[:, 2], table[:, 3]


def fits_more_matches(model: pycolmap.Reconstruction, rival: pycolmap.Reconstruction, path: Path) -> bool:
    """Tell whether clearly more of the database's matches are inliers of `model` than of `rival`."""
    inliers, rival_inliers = (MatchGraph(each, path).pairs()[2].sum() for each in (model, rival))
    return bool(inliers > (1 + _MIN_GAIN) * rival_inliers)


def verified_pairs(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the database's pairs of image ids [P, 2] that have verified matches, and how many [P]."""
    with pycolmap.Database.open(path) as database:
        ids, counts = database.read_two_view_geometry_num_inliers()
    return np.array(list(map(pycolmap.pair_id_to_image_pair, ids)), int).reshape(-1, 2), np.array(counts, int)


def camera_rays(camera: pycolmap.Camera, pixels: np.ndarray) -> np.ndarray:
    """Return unit rays [K, 3] in the camera's frame through `pixels` [K, 2], or NaN where undistortion fails."""
    return unit(camera.cam_ray_from_img(pixels.astype(np.float64)).reshape(-1, 3))


def world_rays(pose: pycolmap.Rigid3d, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a camera's `rays` [K, 3] in the world's frame, and its centre [3]."""
    matrix = pose.matrix()
    return rays @ matrix[:, :3], -matrix[:, 3] @ matrix[:, :3]


def angular_tolerance(camera: pycolmap.Camera) -> float:
    return float(camera.cam_from_img_threshold(_TOLERANCE * max(camera.width, camera.height)))


def _long_side(image: pycolmap.Image) -> int:
    return int(max(image.camera.width, image.camera.height))
