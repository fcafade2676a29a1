"""How far a mesh of the demo scene is from its exact surface, in pixels' footprints."""

import json
from pathlib import Path

import numpy as np
import trimesh
from scipy.spatial import KDTree

from nvs.geometry.poses import fit_similarity
from nvs.synthetic.still_life import photo_cameras, still_life

_POINTS = 40_000
_NEAREST_FACES = 24
_SEVERAL = 3


def project_to_scene(project):
    """[4, 4], by the cameras alone: COLMAP chooses its own frame and scale."""
    frames = json.loads((project / "transforms.json").read_text())["frames"]
    poses = np.array([frame["transform_matrix"] for frame in sorted(frames, key=lambda f: Path(f["file_path"]).name)])
    return fit_similarity(poses[:, :3, 3], np.array([camera.position for camera in photo_cameras()]))


def seen_surface():
    """The points [N, 3] that the photos' pixels show, thinned evenly, and each pixel's footprint [N].

    A point counts if at least three photos show it.
    """
    scene, cameras, points, footprints = still_life(), photo_cameras(), [], []
    for camera in cameras:
        sparse = camera.scaled(1 / 8)
        depth = scene.surface(sparse).depth.reshape(-1, 1)
        points.append(camera.position + sparse.directions(sparse.pixel_centres()).reshape(-1, 3) * depth)
        footprints.append(depth[:, 0] / camera.fx)
    points, footprints = np.concatenate(points), np.concatenate(footprints)
    photos = np.zeros(len(points), int)
    for camera in (camera.scaled(1 / 2) for camera in cameras):
        in_view = camera.sees(points)
        pixels, depths = camera.project(points[in_view])
        photos[in_view] += depths < 1.02 * scene.surface(camera).depth[*pixels.astype(int).T[::-1]]
    return points[photos >= _SEVERAL], footprints[photos >= _SEVERAL]


def distances(mesh):
    """For a trimesh in the scene's frame: (points [N, 3], distances [N]) from it to the truth, and the same back.

    The first are even by area, and the second by pixel. Nothing is left out or capped.
    """
    seen, footprints = seen_surface()
    samples, _ = trimesh.sample.sample_surface(mesh, _POINTS, seed=0)
    local_footprints = footprints[KDTree(seen).query(samples, 8)[1]].mean(1)
    there = still_life().distance(samples) / local_footprints

    chosen = np.random.default_rng(0).permutation(len(seen))[:_POINTS]
    return (samples, there), (seen[chosen], _distances_to(mesh, seen[chosen]) / footprints[chosen])


def _distances_to(mesh, points):
    """To the nearest of the faces about each point, so never less than the truth."""
    faces = KDTree(mesh.triangles_center).query(points, _NEAREST_FACES, workers=-1)[1]
    repeated = points.repeat(_NEAREST_FACES, 0)
    nearest = trimesh.triangles.closest_point(mesh.triangles[faces.ravel()], repeated)
    return np.linalg.norm(nearest - repeated, axis=1).reshape(faces.shape).min(1)
