"""Photometric refinement (Vu et al. 2012) moves each vertex along its normal to where the photos match best.

Depth maps are matched one at a time, with noisy normals. The fused surface has good normals, and adds up all the views
that see a point. Vertices are [V, 3] in grid space, and faces are int [F, 3].
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.formats.meshes.mesh import vertex_normals
from nvs.meshing.cleanup.adjacency import neighbor_means
from nvs.meshing.cleanup.topology import touching
from nvs.meshing.fusion.depth_maps import DepthMaps
from nvs.meshing.parallel import map_views
from nvs.meshing.stereo.matcher import Matcher
from nvs.models.tangent_planes import tangent_planes

_PASSES = 2
_MAX_VIEWS = 40  # in a pass
_NORMAL_SMOOTHING = 7  # iterations
_MAX_PLANAR_SHARE = 0.5
_SMOOTH_LENGTHS = 0.93, 0.98
_SPACING = 1.5  # pixels between a patch's samples
_STEP = 2.0  # in the footprints of an image's pixels
_MIN_COSINE = 0.35
_MIN_SCORE = 0.5
_VISIBLE = 3.0  # voxels from the depth that a view shows
_SMOOTHNESS, _INERTIA = 1.0, 0.3  # relative to the curvature of the score, summed over the views
_ITERATIONS = 4


def refine(vertices: np.ndarray, faces: np.ndarray, depth_maps: DepthMaps, matcher: Matcher) -> np.ndarray:
    """Planes, which stereo has fitted as a whole, stay as they are."""
    support, planar_support, _ = depth_maps.votes(vertices, _VISIBLE)
    curved = np.flatnonzero(is_curved := planar_support < _MAX_PLANAR_SHARE * support)
    mean_of_neighbors = neighbor_means(faces[touching(is_curved, faces)], len(vertices))[curved].astype(np.float32)
    stride = -(-len(depth_maps.maps) // _MAX_VIEWS)
    vertices = vertices.copy()
    for number in progress.track("Refining against the photos", range(_PASSES)):
        normals = vertex_normals(vertices, faces).astype(np.float32)
        for _ in range(_NORMAL_SMOOTHING):
            normals[curved] = mean_of_neighbors @ normals
        lengths = np.linalg.norm(normals[curved], axis=1)
        normals = normals[curved] / lengths[:, None].clip(1e-6)
        # The mean of the normals is short on thin parts and at edges, which no tangent plane describes.
        mobility = np.interp(lengths, _SMOOTH_LENGTHS, (0, 1))
        surface = matcher.on_device(np.stack([vertices[curved].T, normals.T])).contiguous()
        sums = surface.new_zeros(2, len(curved))
        ask = partial(_ask_view, surface[0], surface[1], depth_maps, matcher)
        for seen, asked in map_views(ask, range(number % stride, len(depth_maps.maps), stride), depth_maps.device):
            sums.index_add_(1, seen, asked)
        targets, weights = sums.cpu().numpy()
        shares = mobility / (weights + _SMOOTHNESS + _INERTIA)

        # These are Jacobi iterations on the data term, the umbrella operator, and a term that keeps plain parts still.
        start = vertices[curved]
        for _ in range(_ITERATIONS):
            smooth = np.einsum("vk,vk->v", mean_of_neighbors @ vertices - start, normals)
            vertices[curved] = start + normals * (shares * (targets + _SMOOTHNESS * smooth))[:, None]
    return vertices


def _ask_view(
    points: Tensor, normals: Tensor, depth_maps: DepthMaps, matcher: Matcher, index: int
) -> tuple[Tensor, Tensor]:
    """Return which [M] of the `points` [3, N] a view sees, and [2, M] the weighted offset that it asks and its weight.

    Both come from a parabola through the scores of the tangent plane and of two that are a step before and behind it.
    """
    depth_map, camera = depth_maps.maps[index], matcher.cameras[index]
    seen = (
        (depth_map.signed_distance(points.to(depth_map.depth.device)).abs_() < _VISIBLE)
        .nonzero()[:, 0]
        .to(points.device)
    )
    to_camera = matcher.on_device(depth_map.camera.position)[:, None] - points[:, seen]
    heights = (to_camera * normals[:, seen]).sum(0)
    facing = (heights.square() > _MIN_COSINE**2 * to_camera.square().sum(0)) & (heights > 0)
    seen, heights = seen[facing], heights[facing]
    x, y, depths = matcher.on_device(-camera.projection()[:, :3]) @ to_camera[:, facing]
    pixels, steps = torch.stack([x, y]) / depths, depths * (_STEP / camera.fx)
    plane = tangent_planes(camera, pixels, 1 / (depths * depth_maps.grid.voxel_size), normals[:, seen])
    planes = torch.stack([plane * (heights / (heights - side * steps)) for side in (-1, 0, 1)])
    scores = matcher.scores(index, pixels, planes, _SPACING)
    slope = (scores[2] - scores[0]) / 2
    curvature = torch.maximum(2 * scores[1] - scores[0] - scores[2], slope.abs())  # This keeps to one step.
    trust = (scores.amax(0) - _MIN_SCORE).clamp_(min=0) / (1 - _MIN_SCORE) * (scores.amin(0) > 0)
    return seen, torch.stack([slope * steps, curvature]) * trust
