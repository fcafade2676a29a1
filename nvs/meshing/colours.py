"""Colouring vertices from the views that show them. In grid space."""

from collections.abc import Sequence

import numpy as np

from nvs import progress
from nvs.meshing.depth_maps import DepthMap


def colour_vertices(
    maps: Sequence[DepthMap], vertices: np.ndarray, normals: np.ndarray, reach: float
) -> tuple[np.ndarray, np.ndarray]:
    """For vertices and normals [V, 3]: uint8 colours [V, 3], and how many maps [V] have a surface within `reach`."""
    points, facing = (maps[0].on_device(np.ascontiguousarray(array.T)) for array in (vertices, normals))
    offsets, squares = (points * facing).sum(0), points.square().sum(0)
    sums = points.new_zeros((len(vertices), 3))
    weights, witnesses = points.new_zeros((2, len(vertices)))
    for depth_map in progress.track("Colouring", maps):
        pixels, gaps = depth_map.look_up(depth_map.project(points))
        near = (gaps.abs() < reach).nonzero()[:, 0]
        eye = depth_map.on_device(depth_map.camera.position)
        ranges = (squares - 2 * (eye @ points) + eye @ eye)[near].clamp(min=1)  # squared
        cosines = (eye @ facing - offsets)[near] * ranges.rsqrt()
        # Near, head-on views whose surface is this very one show it best.
        weight = (cosines.clamp(min=0).square() + 1e-3) / (ranges * (1 + gaps[near].square()))
        sums.index_add_(0, near, depth_map.colour.view(-1, 3).index_select(0, pixels[near]) * weight[:, None])
        weights.index_add_(0, near, weight)
        witnesses[near] += 1
    return (sums / weights[:, None]).nan_to_num(0).round().byte().cpu().numpy(), witnesses.cpu().numpy()
