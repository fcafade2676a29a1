"""`nvs export-mesh`: a coloured triangle mesh of a trained run."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path

import numpy as np

from nvs.api.arguments import check_choice, check_count
from nvs.api.destinations import check_destination, writing
from nvs.api.loading import load_run
from nvs.errors import NvsError
from nvs.formats.mesh import MESH_FORMATS, write_mesh
from nvs.meshing.finishing import Reconstruction
from nvs.meshing.marching_cubes import mesh_by_marching_cubes
from nvs.meshing.sightings import MAX_RESOLUTION, MIN_RESOLUTION
from nvs.meshing.tsdf import mesh_by_tsdf

_METHODS: dict[str, Callable[..., Reconstruction]] = {"tsdf": mesh_by_tsdf, "marching-cubes": mesh_by_marching_cubes}


@dataclass(frozen=True)
class ExportMeshResult:
    run: str
    method: str
    frame: str
    output: Path
    vertices: int
    faces: int
    resolution: int
    voxel_size: float  # in the scene's units
    level: float | None  # of the model's density or distance; None for tsdf


def export_mesh(
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    method: str = "tsdf",
    output: str | Path | None = None,
    resolution: int | None = None,
    level: float | None = None,
    frame: str = "upright",
    gps: bool = False,
) -> ExportMeshResult:
    """Write a run's surface, with vertex colours, to a .glb, .obj or .ply file; by default exports/RUN.glb.

    `resolution` is the number of voxels along the scene's longest side; by default it follows the photos' detail.
    `method` is tsdf, which fuses rendered depth, or marching-cubes, which follows one `level` of the model's density;
    by default the level that agrees best with rendered depth.
    `frame` is upright, for the axes customary in the format, or source, for a posed input's own coordinates.
    `gps` writes where on Earth the origin is into the file, which otherwise gives no place away.
    """
    check_choice("--method", method, _METHODS)
    check_choice("--frame", frame, ("upright", "source"))
    if resolution is not None:
        check_count("--resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)
    if level is not None and method != "marching-cubes":
        raise NvsError(f"--level means nothing to --method {method}. Leave it out, or add --method marching-cubes.")
    if level is not None and not (isinstance(level, Real) and math.isfinite(level)):
        raise NvsError(f"--level must be a finite number, not {level!r}. Leave it out to have one chosen.")
    if output is not None and Path(output).suffix.lower() not in MESH_FORMATS:
        raise NvsError(f"Cannot tell a mesh format from the name {output}. End it in one of {', '.join(MESH_FORMATS)}.")
    opened, model = load_run(project, run, device)
    if gps and opened.project.gps_origin is None:
        raise NvsError("The project has no GPS position: its photos had none that could place it. Leave out --gps.")
    output = opened.project.exports_folder / f"{opened.name}.glb" if output is None else Path(output)
    check_destination(opened.project, output, is_folder=False)

    options: dict[str, float] = {} if level is None else {"level": float(level)}
    built = _METHODS[method](model, opened.training_views, resolution, has_alpha=opened.project.has_alpha, **options)
    upright = MESH_FORMATS[output.suffix.lower()].upright
    mesh = built.mesh.transformed(upright if frame == "upright" else np.linalg.inv(opened.project.source_to_project))
    if gps:
        mesh = replace(mesh, facts={"gps_origin": opened.project.gps_origin})
    with writing(output):
        write_mesh(output, mesh)
    counts = len(mesh.vertices), len(mesh.faces)
    return ExportMeshResult(
        opened.name, method, frame, output, *counts, built.resolution, built.voxel_size, built.level
    )
