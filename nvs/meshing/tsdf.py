"""A mesh from any model: render its median depth from the photos' cameras, and fuse that."""

from collections.abc import Sequence

from nvs.errors import NvsError
from nvs.meshing.finishing import Reconstruction, finish_surface
from nvs.meshing.sightings import Sightings, Wishes, gather_sightings
from nvs.meshing.volume import Volume, choose_truncation, find_blocks, fuse
from nvs.models.interface import Model
from nvs.project.views import View

_MOST_BLOCKS = 262_144  # all of a 512^3 grid, at 4 kB each


def mesh_by_tsdf(model: Model, views: Sequence[View], wishes: Wishes, *, has_alpha: bool = False) -> Reconstruction:
    sightings = gather_sightings(model, views, wishes, has_alpha)
    return finish_surface(fused_volume(sightings), sightings, wishes)


def fused_volume(sightings: Sightings) -> Volume:
    maps, region, grid = sightings.maps, sightings.region, sightings.grid
    blocks = find_blocks(maps, region, grid, sightings.least_views)
    if len(blocks) > _MOST_BLOCKS:
        fits = int(0.9 * sightings.resolution * (_MOST_BLOCKS / len(blocks)) ** 0.5)
        raise NvsError(f"This scene has too much surface for that resolution. Try --resolution {fits}.")
    sightings.require_some(blocks)
    return fuse(maps, blocks, choose_truncation(maps, region, grid))
