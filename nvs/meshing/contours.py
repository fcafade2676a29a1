"""This module moves a mesh's vertices so that its occluding contours and silhouettes lie where the photos show them.

Depth is least reliable at a contour, and stereo cannot mend it there, because a patch spans two surfaces. But two
neighboring pixels on either side of a contour say where it is: together they should show one pixel's worth of the near
surface and one of what is behind it. Any more of either is the distance by which the contour must move. These are the
edge gradients of differentiable rasterization (Laine et al. 2020), each scaled to a Gauss-Newton step.

The surfaces' colors are running means of the photos at each vertex. Where nothing is behind a contour, the photo's
alpha takes their place. A part of the mesh that makes no contour in any photo, such as a wall, does not move.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.sparse import csr_array

from nvs import progress
from nvs.formats.meshes.mesh import face_area_vectors
from nvs.geometry.selection import Selection
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.cpu.runtime.vec3 import dot, minus, mix, plus, row, scaled
from nvs.kernels.formulas.vectors import Vector
from nvs.meshing.cleanup.adjacency import neighbor_means
from nvs.meshing.footprints import pixel_footprints
from nvs.meshing.parallel import map_views
from nvs.meshing.texturing.source_images import PhotoSource, SourceImage
from nvs.models.mesh_rasterizer import Fragments, rasterize

_STEPS, _AVERAGED_STEPS = 12, 5  # The result is the mean of the last ones, each of which is noisy.
_JITTER_STEPS = np.array([0.7549, 0.5698])  # of a sequence that covers a square evenly
_MIN_BATCH = 10  # photos in a step, where there are as many
_VISITS, _MAX_FACES_FOR_VISITS = 2, 400_000  # to each photo; a larger mesh gets one
_EDGE_PIXELS = 6.0  # Photos are shrunk until a typical edge is no longer, since the vertices carry the colors.
_MIN_SCALE = 0.4  # Long edges may be those of flat parts, which are exact, and coarser photos would disturb them.
_MAX_SHIFT = 3.0  # in pixels of the shrunk photos
_CONTOUR_STEP = 4.0  # Neighboring pixels whose depths are this many footprints apart lie across a contour.
_REACH = 3  # pixels beyond a silhouette; if the photo is still opaque there, it shows something that the mesh lacks
_OPAQUE = 0.9
_COLOR_WEIGHT = 3.0  # of a squared difference in RGB, against one in alpha
_CONTOUR_COLOR_WEIGHT = 0.1  # of a pixel at a contour, in a vertex's color
_COLOR_MEMORY = 0.6  # in each step
_COLOR_SPREAD = 0.02  # This much of its neighbors' colors stands in for a vertex that no pixel has shown.
_STEP_SIZE, _DAMPING = 2.0, 0.8  # One image axis sees about half of a shift, so the step is doubled.
_SMOOTHING = 0.1  # In each step, a vertex's shift goes this share of the way to the mean about it.
_MIN_NORMAL_COSINE = 0.1  # between a face's normals before and after
_UNFOLDING_STEPS = 8


def fit_contours(vertices: np.ndarray, faces: np.ndarray, photos: PhotoSource, crop: Selection) -> np.ndarray:
    """Return the new vertices [V, 3]. No face is flipped, and no vertex leaves the `crop`."""
    count, means = len(photos.views), neighbor_means(faces, len(vertices))
    footprints = pixel_footprints(vertices, faces, [view.camera for view in photos.views])
    edges = np.linalg.norm(vertices[faces[:, 0]] - vertices[faces[:, 1]], axis=1) / footprints[faces[:, 0]]
    scale = float(np.clip(_EDGE_PIXELS / np.median(edges), _MIN_SCALE, 1))
    visits = _VISITS if len(faces) <= _MAX_FACES_FOR_VISITS else 1
    batch = max(-(-visits * count // _STEPS), min(_MIN_BATCH, count))
    order = np.resize(np.random.default_rng(0).permutation(count), (_STEPS, batch)).tolist()

    shifts, colors = np.zeros_like(vertices), np.zeros((len(vertices), 4))  # a weighted sum of colors, and the weight
    history: list[np.ndarray] = []
    for step, indices in enumerate(progress.track("Fitting the outlines to the photos", order)):
        known = colors + _COLOR_SPREAD * (means @ colors)
        known[:, :3] /= np.where(known[:, 3:] > 0, known[:, 3:], np.nan)
        colors *= _COLOR_MEMORY
        moved, pulls = vertices + shifts, np.zeros_like(colors)  # a weighted sum of shifts, and the weight
        jitter = (step * _JITTER_STEPS) % 1 - 0.5
        for photo, fragments in map_views(partial(_draw, moved, faces, jitter), photos.iterate(indices, scale)):
            _compare(fragments, faces, photo, jitter, known, colors, pulls)
        shifts += _STEP_SIZE * pulls[:, :3] / (pulls[:, 3:] + _DAMPING)
        shifts += _SMOOTHING * (means @ shifts - shifts)
        shifts /= (np.linalg.norm(shifts, axis=1) * scale / (_MAX_SHIFT * footprints)).clip(1)[:, None]
        history = [*history[1 - _AVERAGED_STEPS :], shifts.copy()]
    return vertices + _without_folds(vertices, faces, np.mean(history, axis=0), means, crop)


def _without_folds(
    vertices: np.ndarray, faces: np.ndarray, shifts: np.ndarray, means: csr_array, crop: Selection
) -> np.ndarray:
    """Smooth the shifts of the vertices whose faces they would flip or flatten, and if that fails, cancel them."""
    before, attempts, suspects = face_area_vectors(vertices, faces), 0, np.ones(len(faces), bool)
    while suspects.any():
        changed = ~crop.contains(vertices + shifts) & shifts.any(1)
        shifts[changed] = 0
        old, new = before[suspects], face_area_vectors(vertices + shifts, faces[suspects])
        sizes = np.linalg.norm(old, axis=1), np.linalg.norm(new, axis=1)
        folded = np.unique(faces[suspects][(old * new).sum(1) < _MIN_NORMAL_COSINE * sizes[0] * np.maximum(*sizes)])
        shifts[folded] = (means[folded] @ shifts) * (attempts < _UNFOLDING_STEPS)
        changed[folded], attempts = True, attempts + 1
        suspects = changed[faces].any(1)
    return shifts


def _draw(
    vertices: np.ndarray, faces: np.ndarray, jitter: np.ndarray, photo: SourceImage
) -> tuple[SourceImage, Fragments]:
    """The mesh is sampled `jitter` [2] off the pixels' centers, or else its contours would settle on those."""
    camera = replace(photo.camera, cx=photo.camera.cx - jitter[0], cy=photo.camera.cy - jitter[1])
    return photo, rasterize(vertices, faces, camera)


def _compare(
    fragments: Fragments,
    faces: np.ndarray,
    photo: SourceImage,
    jitter: np.ndarray,
    known: np.ndarray,
    colors: np.ndarray,
    pulls: np.ndarray,
) -> None:
    """Add a photo to the vertices' `colors` and `pulls` [V, 4]. Their `known` colors are NaN until they are seen."""
    camera = photo.camera
    axes = np.array([camera.pose[:3, 0] / camera.fx, -camera.pose[:3, 1] / camera.fy])
    raster = fragments.face_ids, fragments.inv_depth, fragments.barycentric
    maps = photo.color, photo.alpha, photo.valid
    _compare_pixels(*raster, faces, *maps, jitter, axes, _CONTOUR_STEP / camera.fx, known, colors, pulls, jobs=1)


@inline
def _corner_weights(barycentric: Memory, y: int, x: int) -> Vector:
    second, third = np.float64(barycentric[y, x, 0]), np.float64(barycentric[y, x, 1])
    return max(1 - second - third, 0.0), second, third


@inline
def _color(known: Memory, corners: Memory, weights: Vector) -> Vector:
    others = mix(row(known, corners[1]), weights[1], row(known, corners[2]), weights[2])
    return plus(scaled(row(known, corners[0]), weights[0]), others)


@inline
def _scatter(sums: Memory, corners: Memory, weights: Vector, value: Vector, weight: float) -> None:
    for corner in range(3):
        for axis in range(3):
            sums[corners[corner], axis] += weight * weights[corner] * value[axis]
        sums[corners[corner], 3] += weight * weights[corner]


@Kernel
def _compare_pixels(
    jobs: Jobs,
    face_ids: Memory,
    inv_depth: Memory,
    barycentric: Memory,
    faces: Memory,
    photo: Memory,
    alpha: Memory,
    valid: Memory,
    jitter: Memory,
    axes: Memory,
    min_step: float,
    known: Memory,
    colors: Memory,
    pulls: Memory,
) -> None:
    """`axes` [2, 3] are a pixel's steps to the right and down, at a depth of 1."""
    height, width = face_ids.shape
    for _ in jobs:
        for y in range(_REACH, height - _REACH):
            for x in range(_REACH, width - _REACH):
                face = face_ids[y, x]
                if face < 0 or not valid[y, x]:
                    continue
                weights, near, color_weight = _corner_weights(barycentric, y, x), inv_depth[y, x], 1.0
                for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1)):
                    v, u = y + dy, x + dx
                    # The second term continues the far surface to this pixel, so a slope is not taken for a contour.
                    far = max(inv_depth[v, u], 2 * inv_depth[v, u] - inv_depth[v + dy, u + dx])
                    if far > near * (1 - min_step) or not valid[v, u]:
                        continue
                    color_weight = _CONTOUR_COLOR_WEIGHT
                    if face_ids[v, u] < 0:
                        excess = alpha[y, x] + alpha[v, u] - 1.0
                        weight = 1.0 if excess < _OPAQUE or alpha[y + _REACH * dy, x + _REACH * dx] < 0.5 else 0.0
                    else:
                        front = _color(known, faces[face], weights)
                        back = _color(known, faces[face_ids[v, u]], _corner_weights(barycentric, v, u))
                        contrast, shown = minus(front, back), plus(row(photo[y], x), row(photo[v], u))
                        excess = dot(minus(shown, plus(front, back)), contrast) / dot(contrast, contrast)
                        weight = _COLOR_WEIGHT * dot(contrast, contrast) * min(alpha[y, x], alpha[v, u])
                    if weight > 0:
                        distance = min(max(excess, -1.0), 1.0) - dx * jitter[0] - dy * jitter[1]
                        shift = scaled(mix(row(axes, 0), dx, row(axes, 1), dy), distance / near)
                        _scatter(pulls, faces[face], weights, shift, weight)
                _scatter(colors, faces[face], weights, row(photo[y], x), color_weight * alpha[y, x])
