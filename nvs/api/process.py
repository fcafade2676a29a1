"""`process`: from photos, a video or a posed dataset, to a project."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from nvs import __version__, progress
from nvs.arguments import check_choice, check_count, check_number, coerce_arguments
from nvs.capture.alignment import find_place, parse_up
from nvs.capture.assemble import assemble
from nvs.capture.estimation import MAX_SFM_SIZE, estimate_poses
from nvs.capture.exclusion import exclude_shots
from nvs.capture.images.masks import attach_masks
from nvs.capture.images.panoramas import choose_optics
from nvs.capture.images.video import add_frames, keep_frames
from nvs.capture.loaders.source import FEWEST_PHOTOS, MOST_PHOTOS, list_files, read_source, require_shots
from nvs.capture.report import by_reason
from nvs.capture.shots import Capture, Optics, some_of
from nvs.capture.unposed import drop_poses, forget_placeholder_poses
from nvs.errors import NvsError
from nvs.formats.files import real_path, write_json
from nvs.formats.images.photos import allow_large_images
from nvs.project.directory import Project, locate_project, open_project
from nvs.project.draft import check_project_destination, open_draft
from nvs.project.layout import MANIFEST, OVERVIEW, PROCESS_FILES, PROCESS_FOLDERS, REPORT, read_manifest

SMALLEST_SIZE, LARGEST_SIZE = 16, 8192
_SCRATCH_FORMAT = 2  # rises when the stages that an interrupted `process` left can no longer be trusted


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

    max_size: int = 1600
    lens: Any = None  # Optics, or None
    up: str | None = None
    frames: int | None = None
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


@coerce_arguments()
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
    exclude: Sequence[str] | None = None,
    gps: bool = False,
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
        exclude: Pictures to leave out, each by its path, its name in the source or the project, or a wildcard.
        gps: Store the project's place on Earth, which the photos' GPS gives. By default only scale and north are kept.
            On a project that exists, this adds the place and changes nothing else.
        force: Replace the pictures and cameras of an existing project. Its runs, renders and exports are kept.

    Raises:
        NvsError: If the source cannot be used, or the project cannot be written. Where the source is not at fault, and
            after Ctrl-C or a kill, the same call goes on from the last stage that was finished.
    """
    source, root, options = Path(source), locate_project(project), _Options(max_size, lens, up, frames, poses, fov)
    mask_folders = _paths(masks, object_masks)
    try:
        with allow_large_images():
            if gps and not force and (manifest := read_manifest(root)) and not manifest.get("unfinished"):
                capture = _add_place(open_project(root), source, mask_folders, options, exclude or ())
            else:
                capture = _make(root, source, mask_folders, options, exclude or (), gps=gps, force=force)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise NvsError(
            f"Cannot make the project {root}: {cause}. Check the path, permissions and free space, and run it again."
        ) from error
    made = open_project(root)
    if gps and made.gps_origin is None:
        progress.note("No place on Earth was stored, since GPS did not give the scale.")
    largest = max((view.camera for view in made.views), key=lambda camera: camera.width * camera.height)
    return ProcessResult(
        project=root,
        kind=capture.kind,
        views=len(made.views),
        has_poses=made.has_poses,
        points=len(made.read_points()[0]),
        width=largest.width,
        height=largest.height,
        left_out=capture.left_out,
        reprojection_error=capture.reprojection_error,
        in_metres=made.in_metres,
        report=root / REPORT,
        overview=root / OVERVIEW,
    )


@coerce_arguments()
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
    exclude: Sequence[str] | None = None,
) -> bool:
    """Whether the project is whole, and was made from pictures, poses and masks with this content, by these options."""
    try:
        opened, options = open_project(project), _Options(max_size, lens, up, frames)
        with allow_large_images(), progress.reporting_to(progress.Reporter()):
            _, origin = _read(Path(source), opened.root, _paths(masks, object_masks), options, exclude or ())
    except (NvsError, OSError):
        return False
    recorded = opened.manifest.get("source")
    return isinstance(recorded, dict) and recorded | {"name": None} == origin | {"name": None}


def _make(
    root: Path,
    source: Path,
    mask_folders: list[Path | None],
    options: _Options,
    exclude: Sequence[str],
    *,
    gps: bool,
    force: bool,
) -> Capture:
    direction = None if options.up is None else parse_up(options.up)
    check_project_destination(root, force=force)
    capture, origin = _read(source, root, mask_folders, options, exclude)
    _protect_source(capture, source, root)
    if gps and not (options.poses and capture.kind == "photos" and any(shot.info.gps for shot in capture.shots)):
        raise NvsError("--gps needs photos with GPS positions, whose poses are estimated. Leave it out.")
    frame_size = max(options.max_size, MAX_SFM_SIZE) if capture.videos else 0
    work = _digest([__version__, _SCRATCH_FORMAT, origin["digest"], options.lens, options.frames, frame_size], 16)
    with open_draft(root, work, force=force) as draft:
        if capture.videos:
            add_frames(capture, draft.scratch, options.frames, frame_size)
            keep_frames(capture, draft.folder / "frames")
            _select(capture, source, mask_folders, exclude)
            _protect_source(capture, source, root)
        if capture.needs_poses:
            choose_optics(capture, options.lens)
        if options.poses:
            forget_placeholder_poses(capture)
        else:
            drop_poses(capture, source, options.fov)
        figures = estimate_poses(capture, draft.scratch) if options.poses and capture.needs_poses else {}
        assemble(capture, source, draft, options.max_size, direction, origin, figures, store_place=gps)
    for reason, names in by_reason(capture.left_out).items():
        progress.note(f"Left out {some_of(names, 5)}: {reason}.")
    return capture


def _add_place(
    project: Project, source: Path, mask_folders: list[Path | None], options: _Options, exclude: Sequence[str]
) -> Capture:
    """The options that the project was made with need not be repeated, but those that are given must be the same."""
    with progress.reporting_to(progress.Reporter()):
        capture, origin = _read(source, project.root, mask_folders, options, exclude)
    recorded, left_out = project.manifest.get("source"), project.manifest.get("left_out")
    given = [key for key, default in asdict(_Options()).items() if origin[key] != default]
    given += ["digest"] if any(mask_folders) or exclude else []
    if not isinstance(recorded, dict) or any(recorded.get(key) != origin[key] for key in given):
        raise NvsError(
            f"The project {project.root} was made with other options. Give only --gps to add its place on Earth, or "
            "replace its pictures and cameras with --force."
        )
    if not project.in_metres:
        raise NvsError(f"GPS did not give the project {project.root} its scale, so cannot place it. Leave out --gps.")
    capture.left_out = left_out if isinstance(left_out, dict) else {}
    if (
        place := find_place([shot for shot in capture.shots if shot.name not in capture.left_out], project.views)
    ) is None:
        raise NvsError(f"The photos in {source} are not those of {project.root}, or have lost their GPS positions.")
    write_json(project.root / MANIFEST, project.manifest | {"gps_origin": place})
    progress.note("Added the place on Earth to the project. Its cameras and runs are as they were.")
    return capture


def _paths(*folders: str | Path | None) -> list[Path | None]:
    return [None if folder is None else Path(folder) for folder in folders]


def _read(
    source: Path, root: Path, mask_folders: list[Path | None], options: _Options, exclude: Sequence[str]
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
        _select(capture, source, mask_folders, exclude)
    digest = capture.digest(mask_files)
    if capture.videos and exclude:
        digest = _digest([digest, sorted(exclude)], len(digest))
    return capture, {"name": source.resolve().name, "kind": capture.kind, "digest": digest} | asdict(options)


def _select(capture: Capture, source: Path, mask_folders: list[Path | None], exclude: Sequence[str]) -> None:
    exclude_shots(capture, exclude)
    require_shots(capture, source)
    attach_masks(capture, *mask_folders)


def _digest(values: list[Any], length: int) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:length]


def _protect_source(capture: Capture, source: Path, root: Path) -> None:
    replaced = [real_path(root / name) for name in (*PROCESS_FOLDERS, *PROCESS_FILES)]
    read = [(source if source.is_dir() else source.parent) / name for name in capture.used]
    for path in (source, *read, *capture.videos.values(), *(path for shot in capture.shots for path in shot.files)):
        if any(map(real_path(path).is_relative_to, replaced)):
            raise NvsError(
                f"{path} lies where processing {source} would replace it. Choose another folder with --project."
            )
