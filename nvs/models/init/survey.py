"""This gathers what the photos and the sparse points tell of a scene's shape before any training."""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import evenly_spaced
from nvs.models.init.dense_points import fuse_depth_maps, sweep_depth_maps, visible_depth
from nvs.models.init.gaps import fill_gaps
from nvs.models.init.points import MIN_POINTS, has_depth_range, initial_points
from nvs.models.init.scene_planes import ScenePlanes
from nvs.models.init.sky import Sky, find_sky
from nvs.models.method import TrainingSet
from nvs.models.plane_sweep import SMALL_SIDE, SmallPhoto, small_photo

_GUESSED_POINTS = 20_000
_MAX_ANCHORS = 15_000  # of the sparse points, so that they do not crowd out the planes
_DENSE_ANCHORS = 10_000
_MAX_ZOOMED_PHOTOS, _MAX_ZOOM = 5, 3  # On more photos finer stereo gains little, and can leave floaters.
_MAX_SKY_PHOTOS = 64  # besides the sample


@dataclass(frozen=True, eq=False)
class Survey:
    points: np.ndarray  # [N, 3] for a model to start from; none is in the sky
    colors: np.ndarray  # [N, 3] from 0 to 1
    normals: np.ndarray  # [G, 3] of the first G points, which fill gaps; 0 for those that lie on no plane
    anchors: np.ndarray  # [A, 4] reliable points and samples of planes, each with the distance from which it is known
    sky: Sky | None
    has_depth_range: bool = True  # If not, the points are guesses that may all lie behind the surface.


def survey_scene(data: TrainingSet, wanted: int, rng: np.random.Generator) -> Survey:
    """Find the sky, the planes and the initial points. Stereo is skipped if the `wanted` number of points is there."""
    points, colors = initial_points(data, min(_GUESSED_POINTS, wanted), rng)
    photos = {view: small_photo(data.photos, view) for view in data.photos.sample}
    guessed, far, sparse_count = len(points) > len(data.points), {}, len(data.points)
    zoom = _stereo_zoom(data)
    if not guessed and len(points) < wanted:  # Guessed points are dense already.
        maps = sweep_depth_maps(data.photos, points, zoom=zoom)
        dense, dense_colors = fuse_depth_maps(list(maps.values()), points, colors)
        points, colors = np.concatenate([points, dense]), np.concatenate([colors, dense_colors])
        far = {view: _resized(each.far, photos[view][0]) for view, each in maps.items()}

    sky = _find_sky(data, photos, points, far)
    if sky is not None and (kept := ~sky.contains(points)).sum() >= MIN_POINTS:
        points, colors, sparse_count = points[kept], colors[kept], int(kept[:sparse_count].sum())
    sparse = points[:sparse_count]
    cameras = KDTree([view.camera.position for view in data.photos.views])
    anchors = np.column_stack([sparse, cameras.query(sparse)[0]])
    if guessed:
        return Survey(points, colors, np.empty((0, 3)), anchors, sky, has_depth_range(data.photos))
    planes = ScenePlanes({view: camera for view, (camera, _) in photos.items()}, sparse, points[sparse_count:], rng)
    kept = np.append(np.ones(sparse_count, bool), ~planes.mismatches)
    if zoom > 1:  # Such dense points are exact enough to hold surfaces in place, which few photos do not.
        dense = rng.permutation(points[sparse_count:][~planes.mismatches])[:_DENSE_ANCHORS]
        anchors = np.vstack([anchors, np.column_stack([dense, cameras.query(dense)[0]])])
    gaps, flat = fill_gaps(photos, points[kept], planes, sky, rng)
    points, colors = np.vstack([gaps.positions, points[kept]]), np.vstack([gaps.colors, colors[kept]])
    on_planes = np.column_stack([flat.positions, flat.depths])
    if sky is not None:  # Behind a nearer house, a facade's plane goes on above its roof.
        on_planes = on_planes[~sky.contains(flat.positions)]
    anchors = np.vstack([rng.permutation(anchors)[:_MAX_ANCHORS], on_planes])
    return Survey(points, colors, gaps.normals, anchors, sky)


def _stereo_zoom(data: TrainingSet) -> int:
    """Return how many times finer than usual stereo is to be. With few photos, training cannot mend a rough start."""
    side = min(max(view.camera.width, view.camera.height) for view in data.photos.views)
    return max(1, min(_MAX_ZOOM, side // SMALL_SIDE)) if len(data.photos) <= _MAX_ZOOMED_PHOTOS else 1


def _resized(mask: np.ndarray, camera: Camera) -> np.ndarray:
    return cv2.resize(mask.view(np.uint8), (camera.width, camera.height), interpolation=cv2.INTER_NEAREST_EXACT) > 0


def _find_sky(
    data: TrainingSet, photos: dict[int, SmallPhoto], points: np.ndarray, far: dict[int, np.ndarray]
) -> Sky | None:
    """More than the sample of `photos` is read only if that shows a sky."""
    if data.has_alpha or not data.has_poses:
        return None
    depth = float(np.median([visible_depth(camera, points) for camera, _ in photos.values()]))
    sky = find_sky(photos, data.points, depth, far)
    views = sorted({*photos, *evenly_spaced(len(data.photos), _MAX_SKY_PHOTOS)})
    if sky is None or len(views) == len(photos):
        return sky
    more = {view: photos.get(view) or small_photo(data.photos, view) for view in views}
    return find_sky(more, data.points, depth, far)
