"""This module draws a mesh's bare shape from outside, and finds the sides of it that no photo showed.

A wrong shape can look right from the cameras that it was fitted to, but not from elsewhere.
"""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from nvs.formats.images.plot import label_panel
from nvs.formats.meshes.mesh import face_area_vectors, normalized, vertex_normals
from nvs.geometry.camera import Camera
from nvs.geometry.coverage import SIDES
from nvs.geometry.paths import UP, farthest_point_sample, look_at
from nvs.models.mesh_rasterizer import rasterize

_DIAGONALS = {"front right, from above": (1, -1, 0.9), "back left, from above": (-1, 1, 0.9)}
_PANELS = (("top", *_DIAGONALS, "bottom"), ("front", "right", "back", "left"))
_DISTANCE = 200  # in radii of the mesh, from where the projection is as good as orthographic
_FILL = 0.86  # the share of a panel's side that the mesh spans
_SUPERSAMPLING = 2
_LIGHT = (-0.4, 0.5, 0.77)  # in the camera's axes: over its left shoulder
_BACK_TINT = (0.62, 0.78, 1.0)
_MAX_CAMERAS, _COARSE_SIZE = 32, 128  # for finding the unseen sides; the size is in pixels
_MIN_COSINE = np.cos(np.radians(75))  # between a side's direction and the way to the camera
_MIN_SEEN_SHARE = 0.02  # of the mesh's pixels in one photo


def clay(normals: np.ndarray, camera: Camera) -> np.ndarray:
    """Return the brightness [...] of gray clay with unit `normals` [..., 3], under a light that follows the camera.

    The shading is half-Lambert, so that relief also shows on what is turned away from the light.
    """
    light = camera.pose[:3, :3] @ _LIGHT
    return 0.1 + 0.8 * (0.5 + 0.5 * normals @ light.astype(normals.dtype)).clip(0, 1) ** 2


def draw_outside_views(vertices: np.ndarray, faces: np.ndarray, unit: str = "units", size: int = 480) -> np.ndarray:
    """Return uint8 [2 size, 4 size, 3]: the six sides and two diagonal views, each with a scale bar. Z is up.

    Back faces are blue, and show only where no front face lies behind them, so that one can look into a room.
    """
    centered = vertices - (vertices.min(0) + vertices.max(0)) / 2
    normals = normalized(face_area_vectors(centered, faces))
    rows = [[_draw_panel(centered, faces, normals, name, unit, size) for name in names] for names in _PANELS]
    return np.vstack([np.hstack(row) for row in rows])


def unseen_sides(vertices: np.ndarray, faces: np.ndarray, cameras: Sequence[Camera]) -> tuple[str, ...]:
    """Name the sides that no camera shows. To show one, it must look from that side at surface that faces that way."""
    normals, directions = vertex_normals(vertices, faces), np.array(list(SIDES.values()), np.float32)
    poses = np.array([camera.pose for camera in cameras])
    distance = float(np.median(np.linalg.norm(poses[:, :3, 3] - vertices.mean(0), axis=1)))
    seen = np.zeros(len(SIDES), bool)
    for index in farthest_point_sample(poses, distance, _MAX_CAMERAS):
        camera = cameras[index].fitted(_COARSE_SIZE)
        fragments = rasterize(vertices, faces, camera)
        on_mesh = fragments.face_ids >= 0
        facing = directions @ fragments.interpolate(normals, faces)[on_mesh].T  # [sides, pixels]
        head_on = -directions @ normalized(camera.directions(camera.pixel_centres()[on_mesh])).T > _MIN_COSINE
        seen |= (head_on & (facing == facing.max(0))).sum(1) > _MIN_SEEN_SHARE * on_mesh.sum()
    return tuple(name for name, is_seen in zip(SIDES, seen, strict=True) if not is_seen)


def _draw_panel(
    vertices: np.ndarray, faces: np.ndarray, normals: np.ndarray, name: str, unit: str, size: int
) -> np.ndarray:
    """The `vertices` are centered on the origin, and the `normals` [F, 3] are those of the faces."""
    camera, span = _distant_camera(vertices, np.array((SIDES | _DIAGONALS)[name], float), _SUPERSAMPLING * size)
    is_back = normals @ camera.forward > 0
    colors = clay(np.where(is_back[:, None], -normals, normals), camera)[:, None].repeat(3, 1)
    colors[is_back] = (0.3 + 0.7 * colors[is_back]) * _BACK_TINT
    face_ids = np.full((camera.height, camera.width), len(faces))
    for layer in (np.flatnonzero(is_back), np.flatnonzero(~is_back)):
        ids = rasterize(vertices, faces[layer], camera, barycentric=False).face_ids
        face_ids[ids >= 0] = layer[ids[ids >= 0]]
    palette = np.rint(255 * np.vstack([colors, np.ones(3)])).astype(np.uint8)
    panel = Image.fromarray(palette.take(face_ids, axis=0)).reduce(_SUPERSAMPLING)
    label_panel(panel, name, span, unit, (0, 0, 0))
    return np.array(panel)


def _distant_camera(vertices: np.ndarray, direction: np.ndarray, size: int) -> tuple[Camera, float]:
    """Return a camera that frames the vertices from a direction, and the length that its image spans."""
    pose = look_at(direction, np.zeros(3), UP if direction[:2].any() else np.array([0.0, 1.0, 0.0]))
    local = pose[:3, :3].T @ vertices.T
    low, high = local.min(1), local.max(1)
    diameter = float(np.linalg.norm(high - low))
    span, distance = max(float((high - low)[:2].max()), 1e-3 * diameter) / _FILL, _DISTANCE * diameter / 2
    pose[:3, 3] = pose[:3, :3] @ ((low + high) / 2 + (0, 0, distance))
    focal = size * distance / span
    return Camera(size, size, focal, focal, size / 2, size / 2, pose), span
