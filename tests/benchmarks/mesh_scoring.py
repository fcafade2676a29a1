"""Score meshes and point clouds against what is known of real captures. Like `scoring`, this imports nothing from nvs.

A mesh is a `trimesh.Trimesh`.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import trimesh
from PIL import Image
from scipy.spatial import Delaunay, KDTree

from tests.benchmarks.scoring import read_poses

_DEPTH_STEP = 8 / 255  # The Blender scenes store the distance along each ray as 255 - distance / _DEPTH_STEP.
_REGION_RAYS = 48  # along each side of a box
_MIN_PLANE_HITS = 10
# These are in metres, for a drone flight.
_SUNKEN, _GROUND_TOLERANCE, _MAX_GROUND_EDGE = 3, 1, 6
_MAX_GROUND_SLOPE = np.radians(20)
# These are for measured depth.
_NO_DEPTH = 65535  # as is 0
_DEPTH_STRIDE = 4  # in pixels
_MIN_FRAMES = 3  # that must have measured a place
_MAX_SAMPLES = 3_000_000
_ICP_POINTS, _ICP_ITERATIONS, _ICP_RADII = 10_000, 80, (4, 2, 1)  # The radii are multiples of the threshold.


def first_hits(mesh, origin, directions):
    """Return the points [H, 3] where rays from one origin first meet the mesh, and their rays [H] and faces [H]."""
    origins = np.broadcast_to(origin, directions.shape)
    points, rays, faces = mesh.ray.intersects_location(origins, directions, multiple_hits=False)
    return points.reshape(-1, 3), rays, faces


def against_blender_depth(mesh, scene):
    """Cast the rays of every fourth row and column of a Blender scene's test views at a mesh.

    Return the hits within one quantization step of the true depth, and the hits on empty pixels. Both are percentages
    of the number of opaque pixels.
    """
    split, counts = json.loads((scene / "transforms_test.json").read_text()), np.zeros(3)
    for frame in split["frames"]:
        (depth_file,) = scene.glob(f"{frame['file_path']}_depth_*.png")
        image, pose = Image.open(scene / f"{frame['file_path']}.png"), np.array(frame["transform_matrix"])
        alpha = np.array(image)[::4, ::4, 3].ravel()
        depth = _DEPTH_STEP * (255 - np.array(Image.open(depth_file))[::4, ::4, 0].ravel())
        x, y = np.meshgrid(*(np.arange(0.5, side, 4) - side / 2 for side in image.size))
        focal = image.width / 2 / np.tan(split["camera_angle_x"] / 2)
        directions = np.dstack([x / focal, -y / focal, -np.ones_like(x)]).reshape(-1, 3) @ pose[:3, :3].T
        hits, rays, _ = first_hits(mesh, pose[:3, 3], directions)
        errors = np.abs(np.linalg.norm(hits - pose[:3, 3], axis=1) - depth[rays])
        counts += np.sum((errors < _DEPTH_STEP) & (alpha[rays] == 255)), np.sum(alpha[rays] == 0), np.sum(alpha == 255)
    return (100 * counts[:2] / counts[2]).tolist()


def in_regions(mesh, transforms, regions):
    """Cast a grid of rays through boxes of the photos that show a wall, the ground or the sky. Z is up.

    `transforms` and `regions` are the contents of the JSON files. Return lists, with a figure for each box of its kind:
    `hit` and `sky_hit`, the percentage of rays that meet the mesh; `rms`, the hits' distance from their own plane, in
    percent of their distance from the camera; `normal`, the median angle of their faces to that plane; and for the
    ground, the plane's `slope`. Angles are in degrees. A box with too few hits for a plane gives NaN.
    """
    figures = defaultdict(list)
    for region in regions:
        origin, directions = _rays_through_box(transforms, region["photo"], region["box"])
        points, _, faces = first_hits(mesh, origin, directions)
        figures["sky_hit" if region["shows"] == "sky" else "hit"].append(100 * len(points) / len(directions))
        if region["shows"] == "sky":
            continue
        rms = tilt = slope = np.nan
        if len(points) >= _MIN_PLANE_HITS:
            variances, axes = np.linalg.eigh(np.cov(points.T, bias=True))
            rms = 100 * np.sqrt(max(variances[0], 0)) / np.median(np.linalg.norm(points - origin, axis=1))
            tilt, slope = np.median(_degrees(mesh.face_normals[faces] @ axes[:, 0])), _degrees(axes[2, 0])
        figures["rms"].append(rms)
        figures["normal"].append(tilt)
        if region["shows"] == "ground":
            figures["slope"].append(slope)
    return dict(figures)


def _degrees(cosines):
    return np.degrees(np.arccos(np.minimum(np.abs(cosines), 1)))


def _rays_through_box(transforms, photo, box):
    """The box is in shares of the image. Of a video, whose frames are chosen anew each time, the nearest is taken."""
    frames = {Path(frame["file_path"]).stem: transforms | frame for frame in transforms["frames"]}
    if photo.startswith("frame_"):
        number = int(photo.removeprefix("frame_"))
        photo = min(frames, key=lambda stem: abs(int(stem.removeprefix("frame_")) - number))
    frame, pose = frames[photo], np.array(frames[photo]["transform_matrix"])
    across, down = np.linspace(box[:2], box[2:], _REGION_RAYS).T
    x, y = np.meshgrid(across * frame["w"] - frame["cx"], down * frame["h"] - frame["cy"])
    directions = np.dstack([x / frame["fl_x"], -y / frame["fl_y"], -np.ones_like(x)]).reshape(-1, 3)
    return pose[:3, 3], directions @ pose[:3, :3].T


def against_sparse_ground(points, sparse):
    """Compare a flight's dense points [N, 3] with its sparse ones [S, 3]. Both are in metres, with Z up.

    Return the percentage of points that lie far below every sparse point, not counting isolated ones, and the
    percentage of the open ground that has a point nearby. Open ground is the area of the small, nearly level triangles
    of the sparse points' Delaunay triangulation in plan, so it includes the plain patches between them.
    """
    sparse = sparse[KDTree(sparse).query(sparse, [3])[0][:, 0] < _MAX_GROUND_EDGE]
    terrain = trimesh.Trimesh(sparse, Delaunay(sparse[:, :2]).simplices, process=False)
    edges = np.linalg.norm(terrain.triangles - np.roll(terrain.triangles, 1, axis=1), axis=2)
    is_open = (edges.max(1) < _MAX_GROUND_EDGE) & (np.abs(terrain.face_normals[:, 2]) > np.cos(_MAX_GROUND_SLOPE))
    ground, _ = trimesh.sample.sample_surface(terrain, 20_000, face_weight=is_open * terrain.area_faces, seed=0)
    sunken = points[:, 2] < sparse[:, 2].min() - _SUNKEN
    return 100 * float(sunken.mean()), _percent_near(ground, points, _GROUND_TOLERANCE)


class MeasuredDepth:
    """These are RGB-D frames in the layout of 7-Scenes: NAME.depth.png in millimetres, NAME.pose.txt, and intrinsics.

    The poses are the depth camera's, with OpenCV axes. It is a few centimetres from the colour camera.
    """

    def __init__(self, folder, names):
        self._intrinsics = np.loadtxt(folder / "camera-intrinsics.txt")
        self._poses = {name: np.loadtxt(folder / f"{name}.pose.txt") for name in names}
        self._depths = {}
        for name in names:
            stored = np.array(Image.open(folder / f"{name}.depth.png"))[::_DEPTH_STRIDE, ::_DEPTH_STRIDE]
            self._depths[name] = np.where(stored == _NO_DEPTH, 0, stored) / 1000

    def f_score(self, mesh, transforms, threshold=0.05):
        """Return the precision, recall and F-score in percent, as Tanks and Temples does (Knapitsch et al. 2017).

        The mesh is aligned by a similarity, first between the cameras of its `transforms` file and the measured ones,
        and then by ICP. Both surfaces are resampled in voxels of half the `threshold`, which is in metres. In place of
        a hand-drawn crop, the mesh counts wherever it lies along rays that were measured, whatever its depth.
        """
        ours = {stem.partition(".")[0]: pose[:, 3] for stem, pose in read_poses(transforms).items()}
        start = _similarity(list(ours.values()), [self._poses[name][:3, 3] for name in ours])
        mesh, voxel = mesh.copy().apply_transform(start), threshold / 2
        samples, _ = trimesh.sample.sample_surface(mesh, min(int(4 * mesh.area / voxel**2), _MAX_SAMPLES), seed=0)
        truth, points = self._fused(voxel), _voxel_means(samples, voxel)[0]
        points = _icp(points, truth, threshold)
        points = points[self._times_measured(points) >= _MIN_FRAMES]
        precision, recall = _percent_near(points, truth, threshold), _percent_near(truth, points, threshold)
        return precision, recall, 2 * precision * recall / max(precision + recall, 1e-9)

    def _fused(self, voxel):
        """Return the measured surface [N, 3]. A voxel that few frames fill is sensor noise."""
        clouds = []
        for name, depth in self._depths.items():
            y, x = np.nonzero(depth)
            pixels = np.column_stack([_DEPTH_STRIDE * x, _DEPTH_STRIDE * y, np.ones(len(x))])
            local = pixels @ np.linalg.inv(self._intrinsics).T * depth[y, x, None]
            clouds.append(_voxel_means(trimesh.transform_points(local, self._poses[name]), voxel)[0])
        points, frames = _voxel_means(np.concatenate(clouds), voxel)
        return points[frames >= _MIN_FRAMES]

    def _times_measured(self, points):
        """Count the frames [N] that have a depth at the pixel that each point projects to."""
        counts = np.zeros(len(points), int)
        for name, depth in self._depths.items():
            projected = trimesh.transform_points(points, np.linalg.inv(self._poses[name])) @ self._intrinsics.T
            x, y = np.rint(projected[:, :2] / projected[:, 2:].clip(1e-9) / _DEPTH_STRIDE).T
            inside = (projected[:, 2] > 0) & (x >= 0) & (y >= 0) & (x < depth.shape[1]) & (y < depth.shape[0])
            counts[inside] += depth[y[inside].astype(int), x[inside].astype(int)] > 0
        return counts


def _similarity(points, targets):
    return trimesh.registration.procrustes(np.array(points), np.array(targets), reflection=False)[0]


def _icp(points, targets, threshold):
    """Return the points moved by point-to-point ICP with scale, whose search radius shrinks to the threshold."""
    tree, matrix = KDTree(targets), np.eye(4)
    chosen = np.random.default_rng(0).permutation(points)[:_ICP_POINTS]
    for radius in np.repeat(_ICP_RADII, _ICP_ITERATIONS):
        distances, nearest = tree.query(
            trimesh.transform_points(chosen, matrix), distance_upper_bound=radius * threshold
        )
        if (matched := np.isfinite(distances)).sum() >= 3:
            matrix = _similarity(chosen[matched], targets[nearest[matched]])
    return trimesh.transform_points(points, matrix)


def _voxel_means(points, voxel):
    """Return the mean [V, 3] and the number [V] of the points in each voxel that has any."""
    cells = np.floor((points - points.min(0)) / voxel).astype(np.int64)
    _, owners, counts = np.unique(
        np.ravel_multi_index(cells.T, cells.max(0) + 1), return_inverse=True, return_counts=True
    )
    return np.column_stack([np.bincount(owners, axis) for axis in points.T]) / counts[:, None], counts


def _percent_near(points, others, distance):
    if not (len(points) and len(others)):
        return 0.0
    return 100 * float(np.isfinite(KDTree(others).query(points, distance_upper_bound=distance)[0]).mean())
