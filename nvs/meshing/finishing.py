"""From a volume to the finished mesh: its surface, trimmed to what the cameras saw, and coloured."""

from dataclasses import dataclass

import numpy as np

from nvs.formats.mesh import Mesh, vertex_normals
from nvs.meshing.colours import colour_vertices
from nvs.meshing.sightings import Sightings, require_some
from nvs.meshing.surface import extract_surface, in_cavities, in_large_pieces, keep_vertices
from nvs.meshing.volume import Volume


@dataclass(frozen=True)
class Reconstruction:
    mesh: Mesh  # in the project frame
    resolution: int  # voxels along the longest side of the region that was meshed
    voxel_size: float
    level: float | None = None  # of the model's scalar field, if that was meshed


def finish_mesh(volume: Volume, sightings: Sightings) -> Mesh:
    maps, grid = sightings.maps, sightings.grid
    vertices, faces = extract_surface(volume)
    hidden = in_cavities(vertices, faces, np.array([depth_map.camera.position for depth_map in maps]))
    vertices, faces = keep_vertices(vertices, faces, sightings.region.holds(grid.to_world(vertices)) & ~hidden)
    require_some(faces)
    colours, witnesses = colour_vertices(maps, vertices, vertex_normals(vertices, faces), 2 * volume.truncation)
    kept, faces = keep_vertices(np.arange(len(vertices)), faces, witnesses >= sightings.least_views)
    require_some(faces)
    kept, faces = keep_vertices(kept, faces, in_large_pieces(faces, len(kept)))
    return Mesh(grid.to_world(vertices[kept]), faces, colours[kept])
