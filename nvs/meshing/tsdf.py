"""A mesh from any model: render its median depth from the photos' cameras, and fuse that."""

from collections.abc import Sequence

from nvs.errors import NvsError
from nvs.meshing.finishing import Reconstruction, finish_surface
from nvs.meshing.sightings import MIN_RESOLUTION, Sightings, Wishes, gather_sightings
from nvs.meshing.volume import Volume, choose_truncation, find_blocks, fuse
from nvs.models.interface import Model
from nvs.project.views import View
from nvs.resources import free_host_memory, free_memory

# For each block at the peak: on the device, its sums and means; on the host, its faces while they are decimated.
_DEVICE_BYTES, _HOST_BYTES = 8_000, 20_000


class TooMuchSurface(NvsError):
    def __init__(self, fits: int) -> None:
        remedy = f"Try --resolution {fits}" if fits >= MIN_RESOLUTION else "Close other programs"
        super().__init__(f"At that resolution, this scene has too much surface for the free memory. {remedy}.")
        self.fits = fits


def mesh_by_tsdf(model: Model, views: Sequence[View], wishes: Wishes, *, has_alpha: bool = False) -> Reconstruction:
    sightings = gather_sightings(model, views, wishes, has_alpha)
    return finish_surface(fused_volume(sightings), sightings, wishes)


def fused_volume(sightings: Sightings) -> Volume:
    maps, region, grid = sightings.maps, sightings.region, sightings.grid
    blocks = find_blocks(maps, region, grid, sightings.least_views)
    most = min(free_memory(maps[0].depth.device) / _DEVICE_BYTES, free_host_memory() / _HOST_BYTES)
    if len(blocks) > most:
        raise TooMuchSurface(int(0.9 * sightings.resolution * (most / len(blocks)) ** 0.5))
    sightings.require_some(blocks)
    return fuse(maps, blocks, choose_truncation(maps, region, grid))
