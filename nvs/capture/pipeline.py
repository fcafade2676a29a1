"""The stages of `nvs process`, in order: load the source, choose video frames, run SfM, and assemble the project."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from nvs import progress
from nvs.arguments import check_choice, check_count, check_number
from nvs.capture.alignment import Up, find_gps_origin, find_translation, has_map_coordinates, parse_up
from nvs.capture.assemble import assemble
from nvs.capture.estimation import MAX_SFM_SIZE, estimate_poses
from nvs.capture.exclusion import exclude_shots
from nvs.capture.images.masks import attach_masks
from nvs.capture.images.panoramas import choose_projections
from nvs.capture.images.video import add_frames, keep_frames
from nvs.capture.keyframes import keep_keyframes
from nvs.capture.loaders.archive import unpacked, unpacked_path
from nvs.capture.loaders.listing import list_files
from nvs.capture.loaders.source import read_source
from nvs.capture.rolling_shutter import adjust_for_rolling_shutter
from nvs.capture.shortcomings import describe_shortcomings
from nvs.capture.shots import MAX_PHOTOS, MIN_PHOTOS, Capture, Projection, by_reason, some_of
from nvs.capture.splits import SPLITS, apply_split
from nvs.capture.still_background import find_still_background
from nvs.capture.unposed import drop_poses, forget_placeholder_poses
from nvs.device_names import gpu_index
from nvs.errors import NvsError, RetryableError
from nvs.formats.files import real_path, write_json
from nvs.formats.images.photos import allow_large_images
from nvs.geometry.poses import rigid
from nvs.project.directory import Project, open_project
from nvs.project.draft import check_project_destination, open_draft
from nvs.project.layout import CONTACT_SHEET, MANIFEST, PROCESS_FILES, PROCESS_FOLDERS, read_manifest
from nvs.version import __version__

_MIN_SIZE, _MAX_SIZE = 16, 8192
_SCRATCH_FORMAT = 5  # This rises when the stages that an interrupted `process` left can no longer be used.
_RECORDED = ("max_size", "lens", "up", "frames", "poses", "fov")  # nvs.json holds these; masks count by their digest.
_LACKS_MASKS = "lacks_object_masks"  # in the same record: a still background was found, and left in


@dataclass(frozen=True, kw_only=True)
class ProcessOptions:
    """The validated options of `nvs.process`, whose docstring describes them."""

    max_size: int = 1600
    masks: str | Path | None = None
    object_masks: str | Path | None = None
    object: bool | Literal["if-needed"] = False  # whether to make object masks; `run` does so only for a turntable
    object_weights: str | Path | None = None
    lens: Any = None  # a Projection, or None
    up: str | None = None
    frames: int | None = None
    poses: bool = True
    fov: float | None = None
    exclude: Sequence[str] | None = None
    split: str | None = None
    gps: bool = False
    force: bool = False
    device: str = "auto"

    def __post_init__(self) -> None:
        gpu_index(self.device)
        check_count("--max-size", self.max_size, _MIN_SIZE, _MAX_SIZE)
        if self.lens is not None:
            check_choice("--lens", self.lens, get_args(Projection))
        if self.split is not None:
            check_choice("--split", self.split, SPLITS)
        if self.split is not None and not self.poses:
            raise NvsError("A test view is scored at its own pose, so --split cannot go with --no-poses.")
        if self.frames is not None:
            check_count("--frames", self.frames, MIN_PHOTOS, MAX_PHOTOS)
        if self.fov is not None:
            check_number("--fov", self.fov, 1, 150)
        if self.fov is not None and self.poses:
            raise NvsError("--fov goes with --no-poses. Otherwise SfM finds the focal length: leave it out.")
        if self.object is True and self.object_masks is not None:
            raise NvsError("--object makes the masks that --object-masks gives. Leave out one of them.")
        if self.up is not None and not self.poses:
            raise NvsError("With --no-poses, up is the top of the photos. Leave out --up.")

    @property
    def mask_folders(self) -> list[Path | None]:
        return [None if folder is None else Path(folder) for folder in (self.masks, self.object_masks)]


def process_source(source: Path, root: Path, options: ProcessOptions) -> Capture:
    """Make the project at `root`. With `gps` and without `force`, a finished project only gains its GPS origin."""
    try:
        with allow_large_images():
            if options.gps and not options.force and (found := read_manifest(root)) and not found.get("unfinished"):
                with _unpacked(source, root, options) as (content, options):
                    return _add_gps_origin(content, open_project(root), options)
            up = None if options.up is None else parse_up(options.up)
            check_project_destination(root, force=options.force)
            with _unpacked(source, root, options) as (content, options):
                return _make_project(content, root, options, up)
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        raise NvsError(
            f"Cannot make the project {root}: {cause}. Check the path, permissions and free space, and run it again."
        ) from error


def process_if_needed(source: Path, root: Path, options: ProcessOptions) -> bool:
    """Do only what the project at `root` still lacks, as `nvs run` does. Return whether there was anything to do."""
    if not is_processed(source, root, options):
        check_project_destination(root, force=options.force)  # Otherwise `gps` would accept another source.
        process_source(source, root, options)
    elif options.gps and (
        (project := open_project(root)).omits_offset or (project.in_metres and not project.shares_place)
    ):
        process_source(source, root, replace(options, force=False))
    else:
        progress.note("The project holds these pictures already.")
        if options.gps and not project.in_metres and not project.has_map_source:
            progress.note("It has no place on Earth to store, since GPS did not give its scale.")
        return False
    return True


def is_processed(source: Path, root: Path, options: ProcessOptions) -> bool:
    """Tell whether the project is whole, and was made by these options from a source with the same content."""
    try:
        project = open_project(root)
        silence = progress.reporting_to(progress.Reporter())
        with allow_large_images(), silence, _unpacked(source, root, options) as (content, options):
            _, record = _load(content, project.root, options)
    except (NvsError, OSError):
        return False
    stored = project.manifest.get("source")
    if not isinstance(stored, dict) or options.object not in ("if-needed", stored.get("object", False)):
        return False
    if options.object and stored.get(_LACKS_MASKS):
        return False
    ignored = {"name": None, "object": None, _LACKS_MASKS: None}
    return stored | ignored == record | ignored


@contextmanager
def _unpacked(source: Path, root: Path, options: ProcessOptions) -> Iterator[tuple[Path, ProcessOptions]]:
    """Yield the source and the options with folders in place of archives. Masks may be in the source's."""
    with ExitStack() as stack:
        content = stack.enter_context(unpacked(source, root))
        masks, object_masks = (
            folder and stack.enter_context(unpacked(unpacked_path(folder, source, content), root))
            for folder in options.mask_folders
        )
        yield content, replace(options, masks=masks, object_masks=object_masks)


def _make_project(source: Path, root: Path, options: ProcessOptions, up: Up | None) -> Capture:
    capture, record = _load(source, root, options)
    _protect_source(capture, source, root)
    is_located = capture.is_georeferenced or (capture.kind == "photos" and any(s.info.gps for s in capture.shots))
    if options.gps and not (options.poses and (is_located or has_map_coordinates(capture))):
        raise NvsError(
            "--gps needs photos with GPS positions, whose poses are estimated, or georeferenced cameras. Leave it out."
        )
    frame_size = max(options.max_size, MAX_SFM_SIZE) if capture.videos else 0
    inputs = [record["digest"], options.lens, options.frames, frame_size, options.object, options.object_weights]
    work = _digest([__version__, _SCRATCH_FORMAT, *inputs], 16)
    with open_draft(root, work, force=options.force) as draft:
        if capture.videos:
            add_frames(capture, draft.scratch, options.frames, frame_size)
            keep_frames(capture, draft.folder / "frames")
            _exclude_and_mask(capture, source, options)
            _protect_source(capture, source, root)
        if capture.needs_poses:
            choose_projections(capture, options.lens)
        if options.poses:
            forget_placeholder_poses(capture)
        else:
            drop_poses(capture, source, options.fov)
        needs_masks = _needs_object_masks(capture, options)
        if needs_masks and not options.object:
            record[_LACKS_MASKS] = True
        elif needs_masks:
            from nvs.capture.segmentation.object_masks import keep_object_masks, make_object_masks  # It imports torch.

            make_object_masks(capture, draft.scratch, options.object_weights)
            keep_object_masks(draft.scratch, draft.folder)
            record["object"] = True
        if options.poses and capture.needs_poses:
            _estimate_poses(capture, draft.scratch, options.device)
            adjust_for_rolling_shutter(capture)
        assemble(capture, source, draft, options.max_size, up, record, store_gps=options.gps)
    for reason, names in by_reason(capture.left_out).items():
        progress.note(f"Left out {some_of(names, 5)}: {reason}.")
    for line in describe_shortcomings(capture.coverage, capture.blurred):
        progress.note(line)
    return capture


def _needs_object_masks(capture: Capture, options: ProcessOptions) -> bool:
    """Tell whether masks are asked for or called for. Refuse a capture whose poses would be wrong without them."""
    if options.object is True:
        return True
    if options.object_masks is not None or not (options.object or (options.poses and capture.needs_poses)):
        return False
    if (background := find_still_background(capture.shots)) is None:
        return False
    found = "The subject turns before a background that stands still, as on a turntable"
    remedy = "Give --object to have it masked, or give your own masks as --object-masks."
    if options.object:
        progress.note(f"{found}, so object masks are made. Check them in the project's {CONTACT_SHEET}.")
    elif background == "textured":
        otherwise = "If the camera did move, hide what stays in its picture with --masks."
        raise NvsError(f"{found}. The camera would seem not to move. {remedy} {otherwise}")
    else:
        progress.note(f"{found}. That background will smear in the model, and may spoil the poses. {remedy}")
    return True


def _estimate_poses(capture: Capture, scratch: Path, device: str) -> None:
    try:
        estimate_poses(capture, scratch, None if device == "cpu" else gpu_index(device) or 0)
    except NvsError as error:
        if (scratch / CONTACT_SHEET).exists():  # A retryable error keeps the scratch folder.
            raise RetryableError(f"{error}\n{scratch / CONTACT_SHEET} shows the masks that were made.") from error
        raise


def _add_gps_origin(source: Path, project: Project, options: ProcessOptions) -> Capture:
    """The options that the project was made with need not be repeated, but those that are given must be the same."""
    with progress.reporting_to(progress.Reporter()):
        capture, record = _load(source, project.root, options)
    stored, left_out = project.manifest.get("source"), project.manifest.get("left_out")
    given = [key for key in _RECORDED if record[key] != getattr(ProcessOptions, key)]
    given += ["digest"] if any(options.mask_folders) or options.exclude else []
    wanted = {key: record[key] for key in given} | ({"object": True} if options.object is True else {})
    if not isinstance(stored, dict) or any(stored.get(key) != value for key, value in wanted.items()):
        raise NvsError(
            f"The project {project.root} was made with other options. Give only --gps to add its place on Earth, or "
            "replace its pictures and cameras with --force."
        )
    if not (project.in_metres or has_map_coordinates(capture)):
        raise NvsError(f"GPS did not give the project {project.root} its scale, so cannot place it. Leave out --gps.")
    capture.left_out = left_out if isinstance(left_out, dict) else {}
    capture.leave_out_shots(capture.left_out)
    rotation, place = project.source_to_project[:3, :3], dict[str, Any]()
    if project.in_metres and (origin := find_gps_origin(capture.shots, project.views)) is not None:
        place = {"in_metres": True, "gps_origin": origin}
    elif not project.in_metres and (shift := find_translation(capture.shots, project.views, rotation)) is not None:
        place = {"source_to_project": rigid(rotation, shift).tolist(), "omits_offset": False}
    if not place:
        raise NvsError(f"The photos in {source} are not those of {project.root}, or have lost their GPS positions.")
    write_json(project.root / MANIFEST, project.manifest | place)
    progress.note("Added the place on Earth to the project. Its cameras and runs are as they were.")
    return capture


def _load(source: Path, root: Path, options: ProcessOptions) -> tuple[Capture, dict[str, Any]]:
    """Return the capture, which has its masks unless it is a video, and the record of it that nvs.json holds."""
    capture = read_source(source, [root, *filter(None, options.mask_folders)])
    mask_files: list[list[Path]] = []
    if options.lens is not None and not capture.needs_poses:
        raise NvsError(f"{source} brings its own lenses. Leave out --lens, or give its folder of pictures instead.")
    if capture.kind == "record3d":
        keep_keyframes(capture, options.frames)
    elif options.frames is not None and not capture.videos:
        raise NvsError(f"--frames is for a video, and {source} is not one. Leave it out.")
    if options.split is not None:
        apply_split(capture, options.split)
    if capture.videos:  # It is not known yet which frames need masks.
        mask_files = [list_files(folder) if folder else [] for folder in options.mask_folders]
    else:
        _exclude_and_mask(capture, source, options)
    digest = capture.digest(mask_files)
    if capture.videos and options.exclude:
        digest = _digest([digest, sorted(options.exclude)], len(digest))
    record = {"name": source.resolve().name, "kind": capture.kind, "digest": digest}
    return capture, record | {key: getattr(options, key) for key in _RECORDED}


def _exclude_and_mask(capture: Capture, source: Path, options: ProcessOptions) -> None:
    exclude_shots(capture, options.exclude or ())
    capture.require_shots(source)
    attach_masks(capture, *options.mask_folders)


def _digest(values: list[Any], length: int) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:length]


def _protect_source(capture: Capture, source: Path, root: Path) -> None:
    replaced = [real_path(root / name) for name in (*PROCESS_FOLDERS, *PROCESS_FILES)]
    read = [(source if source.is_dir() else source.parent) / name for name in capture.used]
    for path in (source, *read, *capture.videos.values(), *(path for shot in capture.shots for path in shot.files)):
        if any(map(real_path(path).is_relative_to, replaced)):
            raise NvsError(f"Processing {source} would replace {path}. Choose another folder with --project.")
