"""Holding a model against the matches that it was made from.

Global mapping can displace a whole block of cameras. The model's own reprojection error stays low, because the
observations that would show it are dropped. The matches across the block's edge are still in the database.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pycolmap
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_FEWEST_MATCHES = 30  # of a pair worth believing
_FEWEST_POINTS = 10  # among those, to judge it by
_TOLERANCE = 0.006  # of the long side


@dataclass(frozen=True, eq=False)
class _Picture:
    image: pycolmap.Image
    pixels: np.ndarray  # [features, 2]
    points: np.ndarray  # [features, 3]; NaN for a feature without one

    def misses(self, features: np.ndarray, points: np.ndarray) -> np.ndarray:
        """How far from its `features` [N] it shows those of `points` [N, 3] that exist, in long sides."""
        known, camera, pose = ~np.isnan(points[:, 0]), self.image.camera, self.image.cam_from_world().matrix()
        shown = camera.img_from_cam(points[known] @ pose[:, :3].T + pose[:, 3]).reshape(-1, 2)
        distances = np.linalg.norm(shown - self.pixels[features[known]], axis=1) / max(camera.width, camera.height)
        return np.nan_to_num(distances, nan=1)  # behind the camera


def judge_pairs(model: pycolmap.Reconstruction, path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Matched pairs of image ids [P, 2], and whether [P] each one's points lie where the other's features are."""
    verdicts = []
    with pycolmap.Database.open(path) as database:
        pictures = {image_id: _picture(model, image_id, database) for image_id in model.reg_image_ids()}
        for pair in believed_pairs(database).tolist():
            if not all(image_id in pictures for image_id in pair):
                continue
            one, other = (pictures[image_id] for image_id in pair)
            own, theirs = database.read_two_view_geometry(*pair).inlier_matches.T
            misses = np.append(one.misses(own, other.points[theirs]), other.misses(theirs, one.points[own]))
            if len(misses) >= _FEWEST_POINTS:
                verdicts.append((*pair, np.median(misses) <= _TOLERANCE))
    table = np.array(verdicts, int).reshape(-1, 3)
    return table[:, :2], table[:, 2] > 0


def largest_group(pairs: np.ndarray) -> set[int]:
    """Of the ids that `pairs` [P, 2] connect."""
    graph = coo_array((np.ones(len(pairs)), pairs.T), shape=(pairs.max(initial=0) + 1,) * 2)
    groups = connected_components(graph, directed=False)[1]
    return set(np.flatnonzero(groups == np.bincount(groups).argmax()).tolist())


def believed_pairs(database: pycolmap.Database) -> np.ndarray:
    """int [pairs, 2] of image ids."""
    counted = zip(*database.read_two_view_geometry_num_inliers(), strict=True)
    pairs = [pycolmap.pair_id_to_image_pair(pair) for pair, matches in counted if matches >= _FEWEST_MATCHES]
    return np.array(pairs, int).reshape(-1, 2)


def _picture(model: pycolmap.Reconstruction, image_id: int, database: pycolmap.Database) -> _Picture:
    image, pixels = model.image(image_id), database.read_keypoints(image_id)[:, :2].copy()
    points = np.full((len(pixels), 3), np.nan, np.float32)
    for index in image.get_observation_point2D_idxs():
        points[index] = model.point3D(image.point2D(index).point3D_id).xyz
    return _Picture(image, pixels, points)
