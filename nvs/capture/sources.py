"""Telling what kind of source a path is, and listing a folder of photos."""

import os
from pathlib import Path

from nvs import progress
from nvs.capture.dtu import read_dtu_scene
from nvs.capture.llff import read_llff_scene
from nvs.capture.posed import (
    PicturesNotFound,
    find_colmap_models,
    read_blender_scene,
    read_colmap_scene,
    read_transforms_scene,
)
from nvs.capture.shots import Capture, Shot, some_of
from nvs.errors import NvsError
from nvs.formats.dtu import CAMERA_FILES
from nvs.formats.footage import VIDEO_SUFFIXES, UnreadableVideo, open_footage
from nvs.formats.llff import POSES_FILE
from nvs.formats.names import folded, natural_order
from nvs.formats.pictures import FORMAT_NAMES, SUFFIXES
from nvs.project.layout import MANIFEST

FEWEST_PHOTOS, MOST_PHOTOS = 3, 20_000

_UNSUPPORTED = {
    suffix: reason
    for suffixes, reason in {
        ".dng .cr2 .cr3 .nef .arw .raf .orf .rw2": "raw photos are not supported; export them as JPEG",
        ".avif .jxl .bmp .exr": "its format is not supported; convert it to JPEG or PNG",
        ".insp .insv .360": "it is not stitched; export it from the camera's app as an equirectangular JPEG or MP4",
    }.items()
    for suffix in suffixes.split()
}
_SMALL_COPIES = ("images_2", "images_4", "images_8")


def read_source(source: Path, passed_over: list[Path]) -> Capture:
    """List what `source` holds, reading only headers and poses. Photos in the `passed_over` folders are not its own."""
    if not source.exists():
        raise NvsError(f"{source} does not exist. Give a folder of photos, a video or a posed dataset.")
    if source.is_file():
        capture = _read_file(source, passed_over)
    elif (source / "transforms.json").is_file():
        capture = read_transforms_scene(source / "transforms.json")
    elif (source / "transforms_train.json").is_file():
        capture = read_blender_scene(source)
    elif models := find_colmap_models(source):
        capture = _read_colmap_or_llff(source, models, passed_over)
    elif (source / POSES_FILE).is_file():
        capture = read_llff_scene(source, passed_over)
    elif cameras := [source / name for name in CAMERA_FILES if (source / name).is_file()]:
        capture = read_dtu_scene(cameras[0], passed_over)
    else:
        capture = _read_photos(source, passed_over)
    capture.shots.sort(key=lambda shot: natural_order(shot.name))
    _check_count(len(capture.shots))
    require_shots(capture, source)
    return capture


def require_shots(capture: Capture, source: Path) -> None:
    if capture.shots or capture.videos:
        return
    if not capture.left_out:
        raise NvsError(
            f"There are no videos and no {FORMAT_NAMES} pictures in {source}. Give the folder that holds the photos."
        )
    reason = next(iter(capture.left_out.values()))
    names = [name for name, why in capture.left_out.items() if why == reason]
    raise NvsError(f"No picture in {source} can be used. {some_of(names)}: {reason}.")


def list_files(folder: Path, passed_over: list[Path]) -> list[Path]:
    """All files below `folder`, but for hidden ones, file servers' thumbnails, and those in projects."""
    seen, files = {path.resolve() for path in (folder, *passed_over)}, []

    def refuse(error: OSError) -> None:
        raise NvsError(f"Cannot list {error.filename}: {error.strerror}. Make it readable, or move it away.")

    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        files += [Path(parent, name) for name in sorted(names) if not name.startswith(".")]
        candidates = sorted(folders, key=lambda name: (Path(parent, name).is_symlink(), name))
        folders.clear()
        for name in candidates:
            path = Path(parent, name).resolve()
            hidden = name.startswith(".") or name in ("@eaDir", "__MACOSX")
            if not (hidden or path in seen or (path / MANIFEST).exists()):
                seen.add(path)  # links may lead in circles
                folders.append(name)
    return files


def _read_file(source: Path, passed_over: list[Path]) -> Capture:
    suffix = source.suffix.lower()
    if source.name == "transforms_train.json":
        return read_blender_scene(source.parent)
    if source.name == POSES_FILE:
        return read_llff_scene(source.parent, passed_over)
    if source.name in CAMERA_FILES:
        return read_dtu_scene(source, passed_over)
    if suffix in VIDEO_SUFFIXES:
        return _with_videos(Capture("video"), {source.name: source})
    if suffix == ".json":
        return read_transforms_scene(source)
    if suffix in _UNSUPPORTED:
        raise NvsError(f"Cannot use {source}: {_UNSUPPORTED[suffix]}.")
    raise NvsError(f"{source} is a single file. Give a folder of photos, a video or a posed dataset.")


def _read_colmap_or_llff(source: Path, models: list[Path], passed_over: list[Path]) -> Capture:
    """The model knows more than poses_bounds.npy, but LLFF's reduced pictures do not keep the names that it lists."""
    try:
        return read_colmap_scene(source, models)
    except PicturesNotFound:
        if not (source / POSES_FILE).is_file():
            raise
    return read_llff_scene(source, passed_over)


def _read_photos(source: Path, passed_over: list[Path]) -> Capture:
    capture = Capture("photos")
    files, unused = {}, set()
    for path in list_files(source, passed_over):
        if companion := _companion_folder(source, path):
            unused.add(companion)
        else:
            files[path.relative_to(source).as_posix()] = path
    if unused:
        progress.note(f"Not taken for photos: the pictures in {some_of(sorted(unused))}.")
    photos = {name: path for name, path in files.items() if path.suffix.lower() in SUFFIXES}
    _check_count(len(photos))
    photo_stems, videos = {folded(str(path.with_suffix(""))) for path in photos.values()}, {}
    for name, path in files.items():
        suffix, is_twin = path.suffix.lower(), folded(str(path.with_suffix(""))) in photo_stems
        if name in photos and (info := capture.inspect(name, path)):
            capture.shots.append(Shot(name, path, info))
        elif suffix in _UNSUPPORTED and not is_twin:  # a photo's raw twin is no loss
            capture.left_out[name] = _UNSUPPORTED[suffix]
        elif suffix in VIDEO_SUFFIXES and not (is_twin and len(photos) >= FEWEST_PHOTOS):  # nor is its live twin
            videos[name] = path
    if videos and len(capture.shots) < FEWEST_PHOTOS:
        stills = {
            shot.name: "it lies beside a video, which is used instead; nothing need be done" for shot in capture.shots
        }
        return _with_videos(Capture("video", left_out=capture.left_out | stills), videos)
    capture.left_out |= dict.fromkeys(videos, "it is a video among photos; to use it instead, give it as the source")
    return capture


def _companion_folder(source: Path, path: Path) -> str | None:
    """The folder of masks, or of small copies of images/, that the file lies in."""
    for folder in path.relative_to(source).parents:
        name = folded(folder.name)
        if name in ("mask", "masks") or (name in _SMALL_COPIES and (source / folder).with_name("images").is_dir()):
            return folder.as_posix()
    return None


def _with_videos(capture: Capture, videos: dict[str, Path]) -> Capture:
    refusals = []
    for name in sorted(videos, key=natural_order):
        try:
            with open_footage(videos[name]):
                capture.videos[name] = videos[name]
        except UnreadableVideo as error:
            capture.left_out[name] = error.reason
            refusals.append(error)
    if not capture.videos:
        raise refusals[0]
    return capture


def _check_count(count: int) -> None:
    if count > MOST_PHOTOS:
        raise NvsError(f"The source has {count:,} pictures, and the limit is {MOST_PHOTOS:,}. Use a part of them.")
