"""`nvs.export_mesh` writes a textured triangle mesh of a trained run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nvs.arguments import check_choice, coerce_arguments
from nvs.errors import NvsError
from nvs.formats.images.png import write_png
from nvs.formats.meshes.io import MESH_FORMATS, MeshFormat
from nvs.formats.meshes.mesh import Mesh, Texture
from nvs.geometry.selection import EVERYTHING
from nvs.meshing.objects.finding import check_no_gps, object_of_run
from nvs.meshing.objects.web_size import within_web_size
from nvs.meshing.options import DEFAULT_OBJECT_FACES, DEFAULT_TEXTURED_FACES, DEFAULT_UNTEXTURED_FACES, MeshOptions
from nvs.meshing.pipeline import build_mesh, choose_method
from nvs.meshing.preview import preview_mesh, preview_path
from nvs.meshing.proxy import with_photos_digest
from nvs.models.load import load_run
from nvs.project.destinations import claim_outputs, staged
from nvs.project.export_frames import FRAMES, check_bounds, check_gps, check_mesh_format, choose_selection, to_mesh_file
from nvs.project.scale import read_scale
from nvs.rendering.conditions import freeze_time


@dataclass(frozen=True)
class ExportMeshResult:
    run: str
    method: str
    frame: str
    output: Path
    vertices: int
    faces: int
    resolution: int
    voxel_size: float  # in the unit of `size`
    level: float | None  # of the model's density or distance; None for tsdf
    texture_size: int | None  # None if the colours are at the vertices
    size: tuple[float, float, float]  # along the file's axes; in metres with a scale, unless the frame is source
    bytes: int  # with any material and texture files
    preview: Path
    split: str  # what the next two compare it with: the test or train photos, or if the scene moves, the model
    psnr: float | None  # dB, where it covers them; None if it covers none, or they differ in their light or time
    coverage: float  # the share of their solid pixels that it covers; if it is cropped, of those that show the box
    cropped: bool  # by bounds, or by the viewer's box or erased shapes
    unseen_sides: tuple[str, ...]  # of front, right, back, left, top and bottom, as the preview names them
    metres_per_unit: float | None  # of `size`; None without a scale, except for .stl, .3mf and .usdz
    object: bool  # whether it is the object alone
    watertight: bool
    coloured: bool  # false for the formats for printing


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
    object: bool = False,
    watertight: bool = False,
    stereo: bool = True,
    texture: bool = True,
    texture_size: int | None = None,
    bounds: Sequence[float] | None = None,
    crop: bool = True,
    frame: str = "upright",
    gps: bool = False,
    time: float | None = None,
    force: bool = False,
) -> ExportMeshResult:
    """Write a run's surface to a mesh file, by default exports/RUN.glb, and a preview picture beside it.

    `output` ends in .glb, .obj, .ply, .usdz, or for printing .stl or .3mf, which are always watertight.
    `resolution` is the number of voxels along the scene's longest side; by default it follows the photos' detail.
    `method` is tsdf, which fuses rendered depth, or marching-cubes, which follows one `level` of the model's density;
    by default the level that agrees best with rendered depth. The default method is tsdf, except for a signed distance
    field such as neus, whose zero level is meshed by marching cubes.
    `faces` is the most that it may have; with a texture it gets only those that it needs.
    `object` keeps only the subject, as a closed solid that is level, centred and stands on zero. A box chooses among
    several. The default file is then exports/RUN-object.glb, of under 4 MB.
    `watertight` closes it, for printing.
    `stereo` checks the model's depth against the photos, flattens planes, and leaves out what the photos do not show.
    `texture` bakes the photos into a square of `texture_size` texels, and adds a normal map. Without it, and in a
    .ply, vertices hold colours.
    `bounds` is a box to keep, (x0, y0, z0, x1, y1, z1), in the project frame or with `frame` source in the source's.
    `crop` says whether to leave out what was erased in the viewer and, without `bounds`, to use the box saved there.
    `frame` is upright, for the axes customary in the format, or source, for a posed input's own coordinates.
    `gps` writes where on Earth the origin is into the file, which otherwise gives no place away.
    `time` is when a scene that moves is meshed; by default at its first.
    `force` replaces files that nvs did not write, or that have been changed since.
    """
    check_choice("--frame", frame, FRAMES)
    check_bounds(bounds)
    file_format = _format_of(output)
    check_mesh_format(file_format, frame, gps)
    check_no_gps(object, gps)
    textured, for_the_web = texture and file_format.holds_texture, object and faces is None and texture_size is None
    if faces is None:
        faces = _default_faces(textured, object, file_format.solid)
    watertight = watertight or object or file_format.solid
    options = MeshOptions(resolution, EVERYTHING, faces, watertight, method, level, textured, texture_size, stereo)
    opened, model = load_run(project, run, device)
    check_gps(opened.project, gps)
    read_scale(opened.project)  # A damaged file is refused before the slow work.
    model = freeze_time(model, time)
    method = choose_method(model, options)
    output = (
        opened.project.exports_folder / f"{opened.name}{'-object' * object}.glb" if output is None else Path(output)
    )
    files = [output, *(file_format.companions(output) if textured else ())]
    outputs = claim_outputs(opened.project, [*files, preview_path(output)], force=force)

    selection = choose_selection(opened.project, bounds, frame, crop)
    options = replace(options, crop=selection, colored=not file_format.solid)
    if object:
        options = options.of_object(object_of_run(opened, model, selection))
    mesh, surface = build_mesh(opened, model, options)
    mesh = within_web_size(mesh) if for_the_web else mesh
    preview = preview_mesh(mesh, opened, model, options)
    voxels_across = _spread(mesh) / surface.voxel_size
    mesh, metres = to_mesh_file(mesh, opened.project, frame, file_format, gps, options.levelling)
    if frame == "upright" and not (options.crop or file_format.physical):
        mesh = with_photos_digest(mesh, opened)
    with staged(outputs) as folder:
        file_format.write(folder / output.name, mesh)
        write_png(folder / preview_path(output).name, preview.image, "nvs preview")
    x, y, z = np.ptp(mesh.vertices, axis=0).tolist()
    return ExportMeshResult(
        run=opened.name,
        method=method,
        frame=frame,
        output=output,
        vertices=len(mesh.vertices),
        faces=len(mesh.faces),
        resolution=surface.resolution,
        voxel_size=_spread(mesh) / voxels_across,
        level=surface.level,
        texture_size=len(mesh.colors.image) if isinstance(mesh.colors, Texture) else None,
        size=(x, y, z),
        bytes=sum(path.stat().st_size for path in files),
        preview=preview_path(output),
        split=preview.split,
        psnr=preview.psnr,
        coverage=preview.coverage,
        cropped=bool(selection),
        unseen_sides=preview.unseen_sides,
        metres_per_unit=metres,
        object=object,
        watertight=watertight,
        coloured=options.colored,
    )


def _spread(mesh: Mesh) -> float:
    """Return the RMS distance of the vertices from their mean, which follows a change of units but not of axes."""
    return float(np.sqrt(mesh.vertices.var(0, dtype=float).sum()))


def _default_faces(textured: bool, is_object: bool, for_printing: bool) -> int:
    if textured:
        return DEFAULT_OBJECT_FACES if is_object else DEFAULT_TEXTURED_FACES
    return DEFAULT_TEXTURED_FACES if is_object or for_printing else DEFAULT_UNTEXTURED_FACES


def _format_of(output: str | Path | None) -> MeshFormat:
    suffix = ".glb" if output is None else Path(output).suffix.lower()
    if suffix not in MESH_FORMATS:
        raise NvsError(f"Cannot tell a mesh format from the name {output}. End it in one of {', '.join(MESH_FORMATS)}.")
    return MESH_FORMATS[suffix]
