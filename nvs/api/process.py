"""`process`: from photos, a video or a posed dataset, to a project."""

import hashlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from nvs import __version__, progress
from nvs.api.arguments import check_choice, check_count, check_number
from nvs.capture.assemble import assemble
from nvs.capture.estimation import LARGEST_SEARCH, estimate_poses
from nvs.capture.masks import attach_masks
from nvs.capture.optics import choose_optics
from nvs.capture.placement import parse_up
from nvs.capture.report import by_reason
from nvs.capture.shots import Capture, Optics, some_of
from nvs.capture.sources import FEWEST_PHOTOS, MOST_PHOTOS, list_files, read_source
from nvs.capture.unposed import drop_poses, stands_still
from nvs.capture.video import add_frames, keep_frames
from nvs.errors import NvsError
from nvs.formats.pictures import decoding_photos
from nvs.project.directory import locate_project, open_project
from nvs.project.layout import OVERVIEW, PROCESS_FOLDERS, REPORT
from nvs.project.writing import check_destination, drafting

SMALLEST_SIZE, LARGEST_SIZE = 16, 8192


@dataclass(frozen=True)
class ProcessResult:
    project: Path
    kind: str  # photos, video, colmap, transforms, blender, llff or dtu
    views: int
    has_poses: bool
    points: int
    width: int  # of the largest picture
    height: int
    left_out: dict[str, str]  # a picture's name: why, and what to do
    reprojection_error: float | None  # the mean in pixels, if nvs found the points
    in_metres: bool  # whether GPS gave the scale
    report: Path
    overview: Path  # a picture of the cameras and points


@dataclass(frozen=True)
class _Options:
    """Those that bear on the project, other than the masks."""

    max_size: int
    lens: Any  # Optics, or None
    up: str | None
    frames: int | None
    poses: bool = True
    fov: float | None = None

    def __post_init__(self) -> None:
        check_count("--max-size", self.max_size, SMALLEST_SIZE, LARGEST_SIZE)
        if self.lens is not None:
            check_choice("--lens", self.lens, get_args(Optics))
        if self.frames is not None:
            check_count("--frames", self.frames, FEWEST_PHOTOS, MOST_PHOTOS)
        if self.fov is not None:
            check_number("--fov", self.fov, 1, 150)
            if self.poses:
                raise NvsError(
                    "--fov goes with --no-poses. Otherwise the lens is found along with the poses: leave it out."
                )
        if self.up is not None and not self.poses:
            raise NvsError("With --no-poses, up is the top of the photos. Leave out --up.")


def process(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
    lens: str | None = None,
    up: str | None = None,
    frames: int | None = None,
    poses: bool = True,
    fov: float | None = None,
    force: bool = False,
) -> ProcessResult:
    """Make a project: upright, undistorted pictures with their cameras, and sparse points.

    Args:
        source: A folder of photos or a video, whose poses are estimated; or a COLMAP model, a transforms.json, or a
            Blender, LLFF or DTU scene, whose poses are imported. Missing points are triangulated. It is only read.
        project: The folder to write. By default the current one if it is a project, else ./nvs-project.
        max_size: Larger pictures are shrunk to this many pixels on their long side.
        masks: A folder of masks, named like the pictures, that are black where a picture is to be ignored.
        object_masks: A folder of masks, one for every picture, that are black where there is empty space.
        lens: perspective, fisheye or equirectangular. By default panoramas are recognised, and the rest perspective.
        up: An axis such as "z" or "-y", or a vector such as "0,1,1": in a posed source's frame, else in the one that
            the project gets without it. Or "top" or "back", for that side of the cameras.
        frames: How many to take from a video. By default it follows the motion.
        poses: If false, none are estimated or imported: `train` finds them, for photos that all face about one way.
        fov: Then, the degrees that the photos span on their long side. By default, what they or the source say.
        force: Replace the pictures and cameras of an existing project. Its runs, renders and exports are kept.

    Raises:
        NvsError: If the source cannot be used, or the project cannot be written. Where the source is not at fault, and
            after Ctrl-C or a kill, the same call goes on from the last stage that was finished.
    """
    source, root, options = Path(source), locate_project(project), _Options(max_size, lens, up, frames, poses, fov)
    direction, mask_folders = None if up is None else parse_up(up), _paths(masks, object_masks)
    try:
        with decoding_photos():
            check_destination(root, force=force)
            capture, origin = _read(source, root, mask_folders, options)
            _protect_source(capture, source, root)
            frame_size = max(max_size, LARGEST_SEARCH) if capture.videos else 0
            inputs = [__version__, origin["digest"], lens, frames, frame_size]
            work = hashlib.sha256(ascii(inputs).encode()).hexdigest()[:16]
            with drafting(root, work, force=force) as draft:
                if capture.videos:
                    add_frames(capture, draft.scratch, frames, frame_size)
                    keep_frames(capture, draft.folder / "frames")
                    attach_masks(capture, *mask_folders)
                    _protect_source(capture, source, root)
                if capture.needs_poses:
                    choose_optics(capture, options.lens)
                if not poses or stands_still(capture):
                    drop_poses(capture, source, fov)
                elif capture.needs_poses:
                    estimate_poses(capture, draft.scratch)
                assemble(capture, source, draft, max_size, direction, origin)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise NvsError(
            f"Cannot make the project {root}: {cause}. Check the path, permissions and free space, and run it again."
        ) from error
    for reason, names in by_reason(capture.left_out).items():
        progress.note(f"Left out {some_of(names, 5)}: {reason}.")
    made = open_project(root)
    largest = max((view.camera for view in made.views), key=lambda camera: camera.width * camera.height)
    return ProcessResult(
        project=root,
        kind=capture.kind,
        views=len(made.views),
        has_poses=made.has_poses,
        points=len(capture.points),
        width=largest.width,
        height=largest.height,
        left_out=capture.left_out,
        reprojection_error=capture.reprojection_error,
        in_metres=made.gps_origin is not None,
        report=root / REPORT,
        overview=root / OVERVIEW,
    )


def is_processed(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
    lens: str | None = None,
    up: str | None = None,
    frames: int | None = None,
) -> bool:
    """Whether the project is whole, and was made from pictures, poses and masks with this content, by these options."""
    try:
        opened, options = open_project(project), _Options(max_size, lens, up, frames)
        with decoding_photos(), progress.reporting_to(progress.Reporter()):
            _, origin = _read(Path(source), opened.root, _paths(masks, object_masks), options)
    except (NvsError, OSError):
        return False
    recorded = opened.manifest.get("source")
    return isinstance(recorded, dict) and recorded | {"name": None} == origin | {"name": None}


def _paths(*folders: str | Path | None) -> list[Path | None]:
    return [None if folder is None else Path(folder) for folder in folders]


def _read(
    source: Path, root: Path, mask_folders: list[Path | None], options: _Options
) -> tuple[Capture, dict[str, Any]]:
    """The capture, with its masks unless it is a video, and what nvs.json is to say about it."""
    capture = read_source(source, [root, *filter(None, mask_folders)])
    mask_files: list[list[Path]] = []
    if options.lens is not None and not capture.needs_poses:
        raise NvsError(f"{source} brings its own lenses. Leave out --lens, or give its folder of pictures instead.")
    if options.frames is not None and not capture.videos:
        raise NvsError(f"--frames is for a video, and {source} is not one. Leave it out.")
    if capture.videos:  # which frames need masks is not known yet
        mask_files = [list_files(folder, []) if folder else [] for folder in mask_folders]
    else:
        attach_masks(capture, *mask_folders)
    origin = {"name": source.resolve().name, "kind": capture.kind, "digest": capture.digest(mask_files)}
    return capture, origin | asdict(options)


def _protect_source(capture: Capture, source: Path, root: Path) -> None:
    replaced = [(root / name).resolve() for name in PROCESS_FOLDERS]
    for path in (path for shot in capture.shots for path in shot.files):
        if any(map(path.resolve().is_relative_to, replaced)):
            raise NvsError(
                f"{path} lies in a folder that processing {source} would replace. Choose another folder with --project."
            )
