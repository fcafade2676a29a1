"""`process`: from photos, or a posed dataset, to a project."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvs import progress
from nvs.capture.assemble import assemble
from nvs.capture.estimation import estimate_poses
from nvs.capture.masks import attach_masks
from nvs.capture.shots import Capture, some_of
from nvs.capture.sources import read_source
from nvs.errors import NvsError
from nvs.formats.pictures import quiet_decoding
from nvs.project.directory import locate_project, open_project
from nvs.project.writing import PROCESS_FOLDERS, check_destination, drafting

SMALLEST_SIZE, LARGEST_SIZE = 16, 16384


@dataclass(frozen=True)
class ProcessResult:
    project: Path
    kind: str  # photos, colmap, transforms, blender or llff
    views: int
    points: int
    width: int  # of the largest picture
    height: int
    left_out: dict[str, str]  # a picture's name: why
    reprojection_error: float | None  # the mean in pixels, if nvs found the points


def process(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
    force: bool = False,
) -> ProcessResult:
    """Make a project: upright, undistorted pictures with their cameras, and sparse points.

    Args:
        source: A folder of JPEG or PNG photos, whose poses are estimated; or a COLMAP model, a transforms.json, or
            a Blender or LLFF scene, whose poses are imported. Points that it lacks are triangulated. It is only read.
        project: The folder to write. By default the current one if it is a project, else ./nvs-project.
        max_size: Larger pictures are shrunk to this many pixels on their long side.
        masks: A folder of masks, named like the pictures, that are black where a picture is to be ignored.
        object_masks: A folder of masks, one for every picture, that are black where there is empty space.
        force: Replace the pictures and cameras of an existing project. Its runs, renders and exports are kept.

    Raises:
        NvsError: If the source cannot be used, or the project cannot be written. The folder is then as it was.
    """
    source, root = Path(source), locate_project(project)
    if type(max_size) is not int or not SMALLEST_SIZE <= max_size <= LARGEST_SIZE:
        raise NvsError(f"--max-size must be a whole number from {SMALLEST_SIZE} to {LARGEST_SIZE}, not {max_size!r}.")
    try:
        with quiet_decoding():
            check_destination(root, force=force)
            capture = _read(source, root, masks, object_masks)
            _protect_source(capture, source, root)
            origin = _origin(capture, source, max_size)
            with drafting(root, force=force) as draft:
                if capture.kind == "photos":
                    estimate_poses(capture, draft.scratch)
                assemble(capture, source, draft, max_size, origin)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise NvsError(
            f"Cannot make the project {root}: {cause}. Check the path, permissions and free space."
        ) from error
    _report_left_out(capture)
    largest = max((view.camera for view in open_project(root).views), key=lambda camera: camera.width * camera.height)
    counts, error_px = (len(capture.shots), len(capture.points)), capture.reprojection_error
    return ProcessResult(root, capture.kind, *counts, largest.width, largest.height, capture.left_out, error_px)


def is_processed(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
) -> bool:
    """Whether the project is whole, and was made from pictures, poses and masks with this content, at this size."""
    try:
        opened = open_project(project)
        with quiet_decoding(), progress.reporting_to(progress.Reporter()):
            origin = _origin(_read(Path(source), opened.root, masks, object_masks), Path(source), max_size)
    except (NvsError, OSError):
        return False
    recorded = opened.manifest.get("source")
    return isinstance(recorded, dict) and all(recorded.get(key) == origin[key] for key in ("digest", "max_size"))


def _read(source: Path, root: Path, masks: str | Path | None, object_masks: str | Path | None) -> Capture:
    mask_folders = [None if folder is None else Path(folder) for folder in (masks, object_masks)]
    capture = read_source(source, [root, *filter(None, mask_folders)])
    attach_masks(capture, *mask_folders)
    return capture


def _origin(capture: Capture, source: Path, max_size: int) -> dict[str, Any]:
    return {"name": source.resolve().name, "kind": capture.kind, "digest": capture.digest(), "max_size": max_size}


def _protect_source(capture: Capture, source: Path, root: Path) -> None:
    replaced = [(root / name).resolve() for name in PROCESS_FOLDERS]
    for shot in capture.shots:
        for path in filter(None, (shot.path, *shot.masks, *shot.inverted_masks, shot.object_mask)):
            if any(map(path.resolve().is_relative_to, replaced)):
                raise NvsError(
                    f"{path} lies in a folder that processing {source} would replace. "
                    "Choose another folder with --project."
                )


def _report_left_out(capture: Capture) -> None:
    by_reason = defaultdict(list)
    for name, reason in capture.left_out.items():
        by_reason[reason].append(name)
    for reason, names in by_reason.items():
        progress.note(f"Left out {some_of(names, 5)}: {reason}.")
