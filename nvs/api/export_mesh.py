"""`nvs export-mesh`: a textured triangle mesh of a trained run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nvs.api.conditions import stopped
from nvs.api.loading import load_run
from nvs.api.surfaces import check_gps, check_surface_options, for_file, surface_of
from nvs.arguments import MAX_COUNT, check_choice, check_count, check_number, coerce_arguments
from nvs.errors import NvsError
from nvs.formats.images.png import write_png
from nvs.formats.meshes.io import MESH_FORMATS, MeshFormat
from nvs.formats.meshes.mesh import Mesh, Texture
from nvs.meshing.fusion.sightings import MeshOptions
from nvs.meshing.pipeline import Reconstruction, mesh_by_marching_cubes, mesh_by_tsdf
from nvs.meshing.preview import MeshPreview, preview_mesh
from nvs.meshing.texturing.source_images import PhotoSource, RenderedSource
from nvs.meshing.texturing.uv_atlas import MAX_TEXTURE_SIZE, MIN_TEXTURE_SIZE
from nvs.models.base import Model, Moving, Relightable, Volumetric
from nvs.project.destinations import claim_outputs, staged
from nvs.project.export_frames import choose_box
from nvs.project.runs import Run

_FEWEST_FACES = 100
_MAX_LEVEL = 1e30  # fields are evaluated in float32
_TEXTURED_FACES, _PLAIN_FACES = 400_000, 1_000_000  # by default; without a texture, vertices must carry the detail
METHODS: dict[str, Callable[..., Reconstruction]] = {"tsdf": mesh_by_tsdf, "marching-cubes": mesh_by_marching_cubes}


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
    texture_size: int | None  # None if the colours are at the vertices
    size: tuple[float, float, float]  # along the file's axes, in the scene's units
    bytes: int  # with any material and texture files
    preview: Path
    split: str  # what the next two compare it with: the test or train photos, or if the scene moves, the model
    psnr: float | None  # dB, where it covers them; None if it covers none, or they differ in their light or time
    coverage: float  # the share of their solid pixels that it covers


@coerce_arguments()
def export_mesh(
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    method: str | None = None,
    output: str | Path | None = None,
    resolution: int | None = None,
    level: float | None = None,
    faces: int | None = None,
    watertight: bool = False,
    texture: bool = True,
    texture_size: int | None = None,
    bounds: Sequence[float] | None = None,
    crop: bool = True,
    frame: str = "upright",
    gps: bool = False,
    time: float | None = None,
    force: bool = False,
) -> ExportMeshResult:
    """Write a run's surface to a .glb, .obj or .ply file, by default exports/RUN.glb, and a preview picture beside it.

    `resolution` is the number of voxels along the scene's longest side; by default it follows the photos' detail.
    `method` is tsdf, which fuses rendered depth, or marching-cubes, which follows one `level` of the model's density;
    by default the level that agrees best with rendered depth. The default method is tsdf, except for a signed distance
    field such as neus, whose zero level is meshed by marching cubes.
    `faces` is the most that it may have. `watertight` closes it, for printing.
    `texture` bakes the photos into a square of `texture_size` texels. Without it, and in a .ply, vertices hold colours.
    `bounds` is a box to keep, (x0, y0, z0, x1, y1, z1), in the project frame or with `frame` source in the source's.
    Without it, `crop` says whether to use the box that the viewer saved.
    `frame` is upright, for the axes customary in the format, or source, for a posed input's own coordinates.
    `gps` writes where on Earth the origin is into the file, which otherwise gives no place away.
    `time` is when a scene that moves is meshed; by default at its first.
    `force` replaces files that nvs did not write, or that have been changed since.
    """
    check_surface_options(frame, resolution, bounds)
    if method is not None:
        check_choice("--method", method, METHODS)
    if level is not None:
        check_number("--level", level, -_MAX_LEVEL, _MAX_LEVEL)
    file_format = _format_of(output)
    textured = texture and file_format.holds_texture
    if faces is not None:
        check_count("--faces", faces, _FEWEST_FACES, MAX_COUNT)
    if texture_size is not None:
        check_count("--texture-size", texture_size, MIN_TEXTURE_SIZE, MAX_TEXTURE_SIZE)
        if not textured:
            raise NvsError("--texture-size needs a texture, which --no-texture and .ply files lack. Leave it out.")
    opened, model = load_run(project, run, device)
    check_gps(opened.project, gps)
    still = stopped(model, time)
    method = method or default_method(still)
    build = _at_level(method, level)
    output = opened.project.exports_folder / f"{opened.name}.glb" if output is None else Path(output)
    files = [output, *(file_format.companions(output) if textured else ())]
    preview = preview_of(output)
    outputs = claim_outputs(opened.project, [*files, preview], force=force)

    box = choose_box(opened.project, bounds, frame, crop)
    options = MeshOptions(resolution, box, faces or (_TEXTURED_FACES if textured else _PLAIN_FACES), watertight)
    painter = surface_of(opened, still, build, options)
    mesh = painter.with_texture(texture_size) if textured else painter.with_vertex_colors()
    split, review = _reviewed(mesh, opened, still, moves=isinstance(model, Moving))
    mesh = for_file(mesh, opened.project, frame, file_format.upright, gps)
    with staged(outputs) as folder:
        file_format.write(folder / output.name, mesh)
        write_png(folder / preview.name, review.picture, "nvs preview")
    x, y, z = np.ptp(mesh.vertices, axis=0).tolist()
    return ExportMeshResult(
        run=opened.name,
        method=method,
        frame=frame,
        output=output,
        vertices=len(mesh.vertices),
        faces=len(mesh.faces),
        resolution=painter.surface.resolution,
        voxel_size=painter.surface.voxel_size,
        level=painter.surface.level,
        texture_size=len(mesh.colors.picture) if isinstance(mesh.colors, Texture) else None,
        size=(x, y, z),
        bytes=sum(path.stat().st_size for path in files),
        preview=preview,
        split=split,
        psnr=review.psnr,
        coverage=review.coverage,
    )


def preview_of(mesh: Path) -> Path:
    return mesh.with_name(f"{mesh.name}.preview.png")


def default_method(model: Model) -> str:
    """A signed distance field defines its own surface. A density does not, and fused depth is the safer guide there."""
    return "marching-cubes" if isinstance(model, Volumetric) and model.scalar_field().level is not None else "tsdf"


def _reviewed(mesh: Mesh, run: Run, model: Model, *, moves: bool) -> tuple[str, MeshPreview]:
    """What the mesh is compared with, and the result. Photos of other moments or in other light give no fair PSNR."""
    views = run.held_out_views or run.training_views
    if moves:
        return "model", replace(preview_mesh(mesh, RenderedSource(views, model)), psnr=None)
    review = preview_mesh(mesh, PhotoSource(views, run.corrections))
    split = "test" if run.config.held_out else "train"
    return split, replace(review, psnr=None) if isinstance(model, Relightable) else review


def _at_level(name: str, level: float | None) -> Callable[..., Reconstruction]:
    if level is None:
        return METHODS[name]
    if name != "marching-cubes":
        raise NvsError(f"--level means nothing to --method {name}. Leave it out, or add --method marching-cubes.")
    return partial(METHODS[name], level=level)


def _format_of(output: str | Path | None) -> MeshFormat:
    suffix = ".glb" if output is None else Path(output).suffix.lower()
    if suffix not in MESH_FORMATS:
        raise NvsError(f"Cannot tell a mesh format from the name {output}. End it in one of {', '.join(MESH_FORMATS)}.")
    return MESH_FORMATS[suffix]
