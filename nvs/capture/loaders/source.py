"""This module finds out what kind of source it is given, and calls its loader. Every file is accounted for."""

import os
from dataclasses import replace
from pathlib import Path
from posixpath import dirname, splitext

from nvs.capture.images.masks import attach_own_masks
from nvs.capture.loaders import inventory
from nvs.capture.loaders.auxiliary import COPY, find_auxiliary
from nvs.capture.loaders.colmap import ImagesNotFound, find_colmap_models, read_colmap_scene, workspace_of
from nvs.capture.loaders.dtu import read_dtu_scene
from nvs.capture.loaders.listing import Listing, absolute, list_folder, stem_of, suffix_of
from nvs.capture.loaders.llff import read_llff_scene
from nvs.capture.loaders.scans import find_scans, read_scan_file, read_scan_folder
from nvs.capture.loaders.sequences import read_co3d_scene, read_realestate_scene
from nvs.capture.loaders.transforms import read_blender_scene, read_transforms_scene
from nvs.capture.shots import MIN_PHOTOS, UNSUPPORTED, Capture, Shot, check_image_count, some_of
from nvs.errors import NvsError
from nvs.formats.cameras.co3d import ANNOTATIONS, is_co3d_sequence
from nvs.formats.cameras.colmap import MODEL_FILES, holds_model
from nvs.formats.cameras.detect import SCAN_KINDS, TRANSFORMS_DESCRIPTION, identify_cameras
from nvs.formats.cameras.dtu import CAMERA_FILES
from nvs.formats.cameras.llff import POSES_FILE
from nvs.formats.cameras.realestate10k import is_clip_file
from nvs.formats.images.photos import FORMAT_NAMES, SUFFIXES
from nvs.formats.images.raw import RAW_SUFFIXES
from nvs.formats.images.video_reader import VIDEO_SUFFIXES, UnreadableVideo, open_video
from nvs.formats.names import fold_name, natural_order

_GIVE = "Give a folder of photos, a video or a posed dataset."
_CONVERT = "this kind of video is not supported; convert it to MP4"
_MANY_SEQUENCES = "{} holds a category of CO3D. Give the folder of one of its sequences."
_DATASET_FILES = ("transforms.json", "transforms_train.json", POSES_FILE, *CAMERA_FILES)
_MAX_LOOSE_RATIO = 0.1  # photos outside a nested dataset, per photo in it; with more, the source counts as photos


def read_source(source: Path, reserved: list[Path]) -> Capture:
    """List what `source` holds, reading only headers and poses. Photos in the `reserved` folders are not its own."""
    if not source.exists():
        fault = "is a link that leads nowhere, or in a circle" if source.is_symlink() else "does not exist"
        raise NvsError(f"{source} {fault}. {_GIVE}")
    path = Path(os.path.realpath(source)) if ".." in source.parts else absolute(source)
    if path.is_file() and path.name in MODEL_FILES and holds_model(path.parent):
        path = path.parent
    if path.is_dir():
        listing = list_folder(path, reserved)
        capture = _read_dataset(path, listing, reserved) or _read_loose_files(listing, reserved)
    else:
        listing = Listing(path.parent)
        capture = _read_file(path, reserved)
    capture.shots.sort(key=lambda shot: natural_order(shot.name))
    check_image_count(len(capture.shots))
    if not capture.needs_poses:
        capture.require_shots(source)  # This comes first, since images without a pose would hide the cause.
        for shot in capture.shots:
            for mask in set(shot.files) - {shot.path}:
                capture.use(mask, "a mask that the dataset gives")
        inventory.account_for_images(capture, listing)
        attach_own_masks(capture, reserved)
    inventory.account_for_rest(capture, listing)
    if not (capture.shots or capture.videos or capture.left_out):
        raise NvsError(
            f"There are no videos and no {FORMAT_NAMES} pictures in {source}. "
            + " ".join([*inventory.notable(capture, listing)[:3], "Give the folder that holds the photos."])
        )
    capture.require_shots(source)
    inventory.tell(capture, listing, reserved)
    return capture


def _read_file(path: Path, reserved: list[Path]) -> Capture:
    folder, suffix = path.parent, path.suffix.lower()
    if not path.is_file():
        raise NvsError(f"{path} is not an ordinary file or a folder. {_GIVE}")
    if path.name == POSES_FILE:
        return read_llff_scene(folder, folder)
    if path.name in CAMERA_FILES:
        return read_dtu_scene(path, folder, reserved)
    if is_clip_file(path):
        return read_realestate_scene(path, folder)
    if path.name == ANNOTATIONS:
        raise NvsError(_MANY_SEQUENCES.format(folder))
    if path.name in MODEL_FILES:
        raise NvsError(f"{path} is only a part of a COLMAP model, which needs both cameras and images. {_GIVE}")
    if suffix in VIDEO_SUFFIXES:
        return _with_videos(Capture("video", folder=folder), {path.name: path})
    if (cameras := identify_cameras(folder, path.name)) in SCAN_KINDS:
        return read_scan_file(path, SCAN_KINDS[cameras], reserved)
    if cameras not in (None, TRANSFORMS_DESCRIPTION):
        raise NvsError(
            f"{path} holds {cameras}, which nvs does not import. Give the folder of pictures, and their poses will be "
            "estimated; or convert the cameras to a COLMAP model or to nerfstudio's transforms.json."
        )
    if path.name == "transforms_train.json":
        return read_blender_scene(folder, folder)
    if suffix == ".json":
        return read_transforms_scene(path, folder)
    if suffix in UNSUPPORTED:
        raise NvsError(f"Cannot use {path}: {UNSUPPORTED[suffix]}.")
    if suffix in inventory.ARCHIVE_SUFFIXES:
        raise NvsError(f"{path} is an archive. Unpack it, and give the folder that comes out.")
    if suffix in inventory.GEOMETRY_SUFFIXES:
        raise NvsError(f"{path} is a 3D model, and has no pictures. To see a splat file, use `nvs view`. {_GIVE}")
    if suffix in (*SUFFIXES, *RAW_SUFFIXES):
        raise NvsError(f"{path} is a single file, and a scene takes several photos. Give the folder that holds them.")
    try:  # a video is known by its content, whatever it is called
        return _with_videos(Capture("video", folder=folder), {path.name: path})
    except UnreadableVideo as error:
        if suffix in inventory.OTHER_VIDEO_SUFFIXES:
            raise NvsError(f"Cannot use {path}: {_CONVERT}.") from error
        raise NvsError(
            f"{path} is not a kind of file that nvs reads. If it is a video, convert it to MP4. {_GIVE}"
        ) from error


def _holds_transforms(folder: Path, name: str) -> bool:
    """Other tools use these names too. A file of no known tool counts, so that its fault is reported."""
    return (folder / name).is_file() and identify_cameras(folder, name) in (None, TRANSFORMS_DESCRIPTION)


def _read_dataset(folder: Path, listing: Listing, reserved: list[Path]) -> Capture | None:
    """Load the posed dataset whose root is `folder`, if there is one."""
    source, has_llff = listing.folder, (folder / POSES_FILE).is_file()
    if _holds_transforms(folder, "transforms.json"):
        return read_transforms_scene(folder / "transforms.json", source)
    if _holds_transforms(folder, "transforms_train.json"):
        return read_blender_scene(folder, source)
    if find_colmap_models(folder):
        try:
            return read_colmap_scene(folder, listing)
        except ImagesNotFound:
            # The model knows more than poses_bounds.npy, but LLFF's reduced images lose the names that it lists.
            if not has_llff:
                raise
    if has_llff:
        return read_llff_scene(folder, source)
    if cameras := [folder / name for name in CAMERA_FILES if (folder / name).is_file()]:
        return read_dtu_scene(cameras[0], source, reserved)
    if is_co3d_sequence(folder):
        return read_co3d_scene(folder, source)
    if (folder / ANNOTATIONS).is_file():
        raise NvsError(_MANY_SEQUENCES.format(folder))
    if len(clips := list(filter(is_clip_file, {*folder.glob("*.[tT][xX][tT]"), Path(f"{folder}.txt")}))) == 1:
        return read_realestate_scene(clips[0], source)
    if clips:
        raise NvsError(f"{folder} holds {len(clips)} clips of RealEstate10K. Give the camera file of one of them.")
    return None


def _datasets_below(listing: Listing) -> list[str]:
    """Return the outermost folders below the source that are the roots of posed datasets."""
    roots = set()
    for name in listing.files:
        parent, _, own = name.rpartition("/")
        if own in _DATASET_FILES and (suffix_of(own) != ".json" or _holds_transforms(listing.folder, name)):
            roots.add(parent)
        elif own in ("images.bin", "images.txt") and holds_model(listing.folder / parent):
            roots.add(workspace_of(parent) or parent)
    return sorted(root for root in roots if not any(parent.as_posix() in roots for parent in Path(root).parents))


def _read_loose_files(listing: Listing, reserved: list[Path]) -> Capture:
    """Load a source that is no dataset itself, as the one dataset that is nested in it, or as photos or videos."""
    images = list(filter(inventory.is_image, listing.files))
    has_video = any(suffix_of(name) in VIDEO_SUFFIXES for name in listing.files)
    auxiliary = find_auxiliary(listing.folder, images, has_video)
    photos = [name for name in images if name not in auxiliary and suffix_of(name) in SUFFIXES]
    roots, notes = _datasets_below(listing), []
    scans = {} if roots else find_scans(listing)  # A dataset is preferred, since it is mostly made from such an export.
    roots = roots or sorted(scans)
    inside = tuple(f"{root}/".removeprefix("/") for root in roots)
    # A workspace keeps undistorted copies of the photos that lie above it, or in images/ or input/ beside it.
    homes = {(up / sub).as_posix() for root in roots for up in Path(root).parents for sub in (".", "images", "input")}
    originals = {name for name in photos if (dirname(name) or ".") in homes and not name.startswith(inside)}
    original_stems = set(map(stem_of, originals))
    copies = {name for name in photos if name.startswith(inside) and stem_of(name) in original_stems}
    copied_stems = set(map(stem_of, copies))
    loose = [name for name in photos if not name.startswith(inside)]
    loose = [name for name in loose if not (name in originals and stem_of(name) in copied_stems)]
    if len(roots) > 1 and len(loose) < MIN_PHOTOS and not copies:
        raise NvsError(
            f"{listing.folder} holds {len(roots)} posed datasets, each in its own frame: {some_of(inside, 5)}. Give "
            "one of them. To have the poses of all their pictures estimated together, move their cameras' files away."
        )
    if len(roots) == 1:
        try:
            if capture := (
                read_scan_folder(listing, scans[roots[0]])
                if scans
                else _read_dataset(listing.folder / roots[0], listing, reserved)
            ):
                known = capture.accounted_for if scans else {shot.path for shot in capture.shots}
                unknown = sum(listing.folder / name not in known for name in loose)
                if unknown < max(MIN_PHOTOS, _MAX_LOOSE_RATIO * len(capture.shots)):
                    capture.notes[:0] = [f"Using the posed dataset in {inside[0]}."] if inside[0] else []
                    return capture
        except NvsError as error:
            if len(photos if scans else loose) < MIN_PHOTOS and not has_video:
                raise
            notes.append(f"The dataset in {inside[0] or listing.folder} cannot be used: {error}")
    listing.require_readable()
    capture = _read_photos(listing, auxiliary | dict.fromkeys(sorted(copies), COPY))
    capture.notes += notes
    return capture


def _read_photos(listing: Listing, auxiliary: dict[str, str]) -> Capture:
    capture, folder = Capture("photos", folder=listing.folder, passed_over=dict(auxiliary)), listing.folder
    names = [name for name in listing.files if name not in auxiliary]
    photos = [name for name in names if suffix_of(name) in SUFFIXES]
    developed = set(map(stem_of, photos))  # People often keep these and the raw files in two folders.
    raws = {name: stem_of(name) in developed for name in names if suffix_of(name) in RAW_SUFFIXES}
    photos += [name for name, is_developed in raws.items() if not is_developed]
    check_image_count(len(photos))
    videos = {name: folder / name for name in names if suffix_of(name) in VIDEO_SUFFIXES}
    drawn = {name for name in photos if inventory.is_own_output(folder, name)}
    if len(drawn) < len(photos) or videos:  # A folder of nothing but renders is meant as the source.
        capture.passed_over |= dict.fromkeys(sorted(drawn), inventory.OWN_OUTPUT)
        photos = [name for name in photos if name not in drawn]
    for name in photos:
        if info := capture.inspect(name, folder / name):
            capture.shots.append(Shot(name, folder / name, info))
    photo_stems = {fold_name(splitext(name)[0]) for name in photos}
    for name in names:
        suffix, has_photo = suffix_of(name), fold_name(splitext(name)[0]) in photo_stems
        if raws.get(name) or (suffix in UNSUPPORTED and has_photo):
            capture.passed_over[name] = inventory.RAW_SIDECAR
        elif suffix in UNSUPPORTED:
            capture.left_out[name] = UNSUPPORTED[suffix]
        elif name in videos and has_photo and len(photos) >= MIN_PHOTOS:
            capture.pass_over(videos.pop(name), inventory.LIVE_SIDECAR)
        elif name not in videos and suffix in inventory.OTHER_VIDEO_SUFFIXES:
            capture.leave_out(name, folder / name, _CONVERT)
    capture.accounted_for.update(videos.values())
    if videos and len(capture.shots) < MIN_PHOTOS:
        reason = "it lies beside a video, which is used instead; nothing need be done"
        capture.left_out |= {shot.name: reason for shot in capture.shots}
        return _with_videos(replace(capture, kind="video", shots=[]), videos)
    capture.left_out |= dict.fromkeys(videos, "it is a video among photos; to use it instead, give it as the source")
    return capture


def _with_videos(capture: Capture, videos: dict[str, Path]) -> Capture:
    refusals, rendered = [], []
    for name in sorted(videos, key=natural_order):
        try:
            with open_video(videos[name]) as reader:
                capture.videos[name] = videos[name]
                rendered += [name] * reader.container.metadata.get("comment", "").startswith("nvs ")
        except UnreadableVideo as error:
            capture.left_out[name] = error.reason
            refusals.append(error)
    if not capture.videos:
        raise refusals[0]
    if len(rendered) < len(capture.videos):
        for name in rendered:
            capture.pass_over(capture.videos.pop(name), inventory.OWN_OUTPUT)
    return capture
