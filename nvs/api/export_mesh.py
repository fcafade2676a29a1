"""`nvs export-mesh`: a coloured triangle mesh of a trained run."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.api.arguments import check_choice, check_count
from nvs.api.destinations import check_destination, writing
from nvs.api.loading import load_run
from nvs.errors import NvsError
from nvs.formats.mesh import MESH_FORMATS, write_mesh
from nvs.meshing.tsdf import MAX_RESOLUTION, MIN_RESOLUTION, mesh_by_tsdf

_METHODS = {"tsdf": mesh_by_tsdf}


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


def export_mesh(
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    method: str = "tsdf",
    output: str | Path | None = None,
    resolution: int | None = None,
    frame: str = "upright",
) -> ExportMeshResult:
    """Write a run's surface, with vertex colours, to a .glb, .obj or .ply file; by default exports/RUN.glb.

    `resolution` is the number of voxels along the scene's longest side; by default it follows the photos' detail.
    `frame` is upright, for the axes customary in the format, or source, for a posed input's own coordinates.
    """
    check_choice("--method", method, _METHODS)
    check_choice("--frame", frame, ("upright", "source"))
    if resolution is not None:
        check_count("--resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)
    if output is not None and Path(output).suffix.lower() not in MESH_FORMATS:
        raise NvsError(f"Cannot tell a mesh format from the name {output}. End it in one of {', '.join(MESH_FORMATS)}.")
    opened, model = load_run(project, run, device)
    output = opened.project.exports_folder / f"{opened.name}.glb" if output is None else Path(output)
    check_destination(opened.project, output, is_folder=False)

    built = _METHODS[method](model, opened.training_views, resolution, has_alpha=opened.project.has_alpha)
    upright = MESH_FORMATS[output.suffix.lower()].upright
    mesh = built.mesh.transformed(upright if frame == "upright" else np.linalg.inv(opened.project.source_to_project))
    with writing(output):
        write_mesh(output, mesh)
    return ExportMeshResult(
        opened.name, method, frame, output, len(mesh.vertices), len(mesh.faces), built.resolution, built.voxel_size
    )
