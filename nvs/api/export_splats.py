"""`nvs export-splats`: a run's Gaussians, for other viewers or as a web page."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nvs.api.loading import load_run
from nvs.arguments import check_choice, coerce_arguments
from nvs.errors import NvsError
from nvs.formats.splats.arrays import SplatArrays
from nvs.formats.splats.io import SPLAT_FORMATS, SplatFormat, fitting_scale, write_splats
from nvs.formats.splats.metadata import MAX_CAMERAS, RenderSetup, SplatMetadata
from nvs.formats.splats.page import write_page
from nvs.geometry.camera import Camera
from nvs.geometry.paths import farthest_point_sample, typical_camera
from nvs.geometry.poses import rigid, transform_points
from nvs.kernels.splat_layout import PIXEL_VARIANCE
from nvs.models.splats.antialiasing import BAKED_VARIANCE, bake_antialiasing
from nvs.models.splats.io import MadeOfSplats, model_to_splats
from nvs.project.destinations import claim_outputs, staged
from nvs.project.export_frames import FRAMES, check_bounds, choose_box, project_to_file

_PAGE = ".html"
_FAR_OUT = 100  # times its own size from the origin, a scene needs an offset to keep its detail in 24 bits


@dataclass(frozen=True)
class ExportSplatsResult:
    run: str
    frame: str
    output: Path
    splats: int
    bytes: int
    offset: tuple[float, ...] | None  # for map coordinates: add this to the file's positions
    scale: float  # the file's lengths are the scene's times this; 1 unless .spz could not hold them


@coerce_arguments()
def export_splats(
    *,
    project: str | Path | None = None,
    run: str | None = None,
    output: str | Path | None = None,
    frame: str = "upright",
    bounds: Sequence[float] | None = None,
    crop: bool = True,
    bake: bool = True,
    force: bool = False,
) -> ExportSplatsResult:
    """Write a run's splats to a .ply, .splat or .spz file, or an .html page; by default exports/RUN-splats.ply.

    frame   upright, for the axes customary in the format, or source, for a posed input's own coordinates.
    bounds  Keep only the splats whose centres lie in the box (x0, y0, z0, x1, y1, z1).
    crop    Without `bounds`, use the project's saved box, if it has one.
    bake    Fade the thinnest splats, so that the scene looks right in viewers that do not anti-alias.
    force   Replace a file that nvs did not write, or that has been changed since.
    """
    check_choice("--frame", frame, FRAMES)
    check_bounds(bounds)
    suffix = ".ply" if output is None else Path(output).suffix.lower()
    if suffix not in (suffixes := (*SPLAT_FORMATS, _PAGE)):
        raise NvsError(f"Cannot tell a splat format from the name {output}. End it in one of {', '.join(suffixes)}.")
    opened, model = load_run(project, run, "cpu")
    if not isinstance(model, MadeOfSplats):
        raise NvsError(
            f"The run '{opened.name}' is a {opened.config.method} model, which has no splats. "
            "Choose another with --run, or train one with `nvs train --method splat`."
        )
    output = opened.project.exports_folder / f"{opened.name}-splats.ply" if output is None else Path(output)
    outputs = claim_outputs(opened.project, [output], force=force)

    whole, box = model_to_splats(model), choose_box(opened.project, bounds, frame, crop)
    if not len(whole):
        raise NvsError(f"The run '{opened.name}' has no splat that can be seen. Train again with `nvs train`.")
    cameras, distance = _some_cameras([view.camera for view in opened.training_views], whole)
    setup = RenderSetup(np.eye(4), cameras, model.background, model.near, BAKED_VARIANCE * (bake and suffix != _PAGE))
    splats = bake_antialiasing(whole if box is None else whole[box.contains(whole.positions)], setup).visible()
    if not len(splats):
        raise NvsError("No splat lies in the box. Give other --bounds, or export everything with --no-crop.")

    with staged(outputs) as folder:
        if suffix == _PAGE:
            write_page(folder / output.name, splats, setup, opened.name, distance=distance, variance=PIXEL_VARIANCE)
        else:
            kind = SPLAT_FORMATS[suffix]
            to_file = project_to_file(opened.project, frame, kind.upright)
            if frame == "source":
                setup = replace(setup, offset=_offset(transform_points(to_file, whole.positions), kind))
            to_file = rigid(np.eye(3), -setup.offset) @ to_file
            splats = splats.transformed(to_file)
            scale = fitting_scale(splats, suffix, keep_units=frame == "source")
            setup = replace(setup, to_project=np.linalg.inv(to_file), scale=scale)
            write_splats(folder / output.name, splats.scaled(scale), SplatMetadata(not bake, setup))
    offset = tuple(setup.offset.tolist()) if setup.offset.any() else None
    return ExportSplatsResult(opened.name, frame, output, len(splats), output.stat().st_size, offset, setup.scale)


def _some_cameras(cameras: list[Camera], splats: SplatArrays) -> tuple[list[Camera], float]:
    """A few that stand for them all, starting with the first, and how far that one is from what it is aimed at."""
    middle = replace(cameras[0], fx=3 * cameras[0].fx, fy=3 * cameras[0].fy)
    seen = middle.sees(splats.positions)
    distance = float(np.median(np.linalg.norm(splats.positions[seen | ~seen.any()] - middle.position, axis=1)))
    chosen = farthest_point_sample(np.array([camera.pose for camera in cameras]), distance, MAX_CAMERAS)
    return [typical_camera(cameras).at(cameras[index].pose) for index in chosen], distance


def _offset(positions: np.ndarray, kind: SplatFormat) -> np.ndarray:
    """[3] a round point near the positions [N, 3] if they are map coordinates, else the origin."""
    centre = np.median(positions, axis=0)
    size = np.median(np.linalg.norm(positions - centre, axis=1)) or 1.0
    if np.abs(centre).max() < _FAR_OUT * size:
        return np.zeros(3)
    if not kind.keeps_notes:
        raise NvsError(
            "The source's coordinates are too large for a .splat file, which cannot state an offset. "
            "Write a .ply or .spz, or leave out --frame source."
        )
    return centre.round(-int(np.floor(np.log10(size)))) + 0.0
