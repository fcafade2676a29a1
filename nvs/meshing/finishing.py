"""From a volume to a clean surface: trimmed to what the cameras saw, manifold, and of the size asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from nvs import progress
from nvs.meshing.closing import closed_surface
from nvs.meshing.decimation import decimated
from nvs.meshing.fragments import in_cavities, in_real_pieces
from nvs.meshing.sightings import Sightings, Wishes
from nvs.meshing.surface import extract_surface
from nvs.meshing.topology import keep_vertices, made_manifold
from nvs.meshing.volume import Volume
from nvs.project.views import View

_PINHOLE = 24  # edges
_EXACTLY = 1.5  # voxels


@dataclass(frozen=True, eq=False)
class Reconstruction:
    vertices: np.ndarray  # float64 [V, 3] in the project frame
    faces: np.ndarray  # int32 [F, 3]. There are more than was wished only if its tunnels and pieces need them.
    resolution: int  # voxels along the longest side of the region that was meshed
    voxel_size: float
    distance: float  # the median depth at which the cameras see it
    views: Sequence[View]  # those that it was made from
    level: float | None = None  # of the model's scalar field, if that was meshed


def finish_surface(volume: Volume, sightings: Sightings, wishes: Wishes) -> Reconstruction:
    grid, region = sightings.grid, sightings.region
    volume.distances[:] -= min(sightings.sunk / volume.truncation, 0.5)
    vertices, faces = closed_surface(volume, sightings) if wishes.watertight else extract_surface(volume)
    with progress.task("Cleaning the surface"):
        wanted = ~in_cavities(vertices, faces, np.array([depth_map.camera.position for depth_map in sightings.maps]))
        if not wishes.watertight:
            wanted &= region.holds(grid.to_world(vertices))
            wanted &= sightings.witnesses(vertices, 2 * volume.truncation) >= sightings.least_views
        vertices, faces = keep_vertices(vertices, faces, wanted)
        sightings.require_some(faces)
        vertices, faces = made_manifold(vertices, faces, np.inf if wishes.watertight else _PINHOLE)
        real = in_real_pieces(vertices, faces, partial(sightings.witnesses, reach=_EXACTLY))
        vertices, faces = keep_vertices(vertices, faces, real)
        sightings.require_some(faces)
    vertices, faces = decimated(vertices, faces, wishes.faces)
    return Reconstruction(
        grid.to_world(vertices), faces, sightings.resolution, grid.voxel, region.distance, sightings.views
    )
