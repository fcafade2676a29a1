"""What `export_mesh` and `export_points` share: a run's surface, and a file of it in the frame asked for."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from nvs import progress
from nvs.arguments import check_choice, check_count
from nvs.errors import NvsError
from nvs.formats.meshes.mesh import Mesh
from nvs.meshing.fusion.sightings import MAX_RESOLUTION, MIN_RESOLUTION, MeshOptions
from nvs.meshing.pipeline import Reconstruction, VolumeTooLarge
from nvs.meshing.texturing.baking import ColorBaker
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource
from nvs.models.base import Model, Moving, Relightable
from nvs.project.directory import Project
from nvs.project.export_frames import FRAMES, check_bounds, project_to_file
from nvs.project.runs import Run


def check_surface_options(frame: str, resolution: int | None, bounds: Sequence[float] | None) -> None:
    check_choice("--frame", frame, FRAMES)
    check_bounds(bounds)
    if resolution is not None:
        check_count("--resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)


def check_gps(project: Project, gps: bool) -> None:
    if gps and project.gps_origin is None and project.in_metres:
        raise NvsError("The project does not store its place on Earth. Add it with `nvs process PHOTOS --gps`.")
    if gps and project.gps_origin is None:
        raise NvsError("The project has no GPS position: its photos had none that could place it. Leave out --gps.")


def surface_of(run: Run, model: Model, method: Callable[..., Reconstruction], options: MeshOptions) -> ColorBaker:
    """Decimation keeps every tunnel and piece. If those need too many faces, coarser voxels close and drop some."""
    views, resolution_is_given = run.training_views, options.resolution is not None
    while True:
        try:
            surface = method(model, views, options, has_alpha=run.project.has_alpha)
        except VolumeTooLarge as shortage:
            if resolution_is_given or shortage.fits < MIN_RESOLUTION:
                raise
            options = replace(options, resolution=shortage.fits)
            progress.note(f"The free memory limits the resolution to {shortage.fits}.")
            continue
        if options.faces is None or len(surface.faces) <= options.faces:
            if isinstance(model, Moving | Relightable):
                return ColorBaker(surface, model, RenderedSource(surface.views, model))
            return ColorBaker(surface, model, PhotoSource(surface.views, run.corrections))
        if surface.resolution == MIN_RESOLUTION:
            raise NvsError(f"This scene is too intricate for so few faces. Try --faces {len(surface.faces)}.")
        options = replace(options, resolution=max(MIN_RESOLUTION, surface.resolution // 2))
        progress.note(f"That is too intricate for {options.faces:,} faces. Trying resolution {options.resolution}.")


def for_file(mesh: Mesh, project: Project, frame: str, upright: np.ndarray, gps: bool) -> Mesh:
    metadata = {"gps_origin": project.gps_origin} if gps else {}
    return replace(mesh.transformed(project_to_file(project, frame, upright)), metadata=metadata)
