"""Sources that bring their own poses: COLMAP models, transforms.json and Blender scenes."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.capture.shots import Capture, Shot
from nvs.errors import NvsError
from nvs.formats.colmap import holds_model, read_model
from nvs.formats.pictures import SUFFIXES
from nvs.formats.point_ply import read_points
from nvs.formats.transforms import Frame, Split, listed_file, read_transforms

_MODEL_FOLDERS = (".", "sparse", "colmap", "colmap/sparse")  # each may hold a model, or numbered ones
_PICTURE_FOLDERS = ("images", "images_2", "images_4", "images_8", "input", ".")
_SPLITS: tuple[Split, ...] = ("train", "test", "val")


class PicturesNotFound(NvsError):
    """None of the pictures that a COLMAP model names is there."""


def find_colmap_models(source: Path) -> list[Path]:
    """The models in the first of the usual places that has any."""
    for place in _MODEL_FOLDERS:
        if holds_model(source / place):
            return [source / place]
        if models := [folder for folder in sorted((source / place).glob("[0-9]*")) if holds_model(folder)]:
            return models
    return []


def read_colmap_scene(source: Path, model_folders: list[Path]) -> Capture:
    model = max(map(read_model, model_folders), key=lambda model: len(model.images))
    if not model.images:
        raise NvsError(f"The COLMAP model in {source} has no posed pictures. Give the folder of photos instead.")
    names = [image.name.replace("\\", "/") for image in model.images]
    # The source may be the model's own folder, up to three levels below the one that holds images/.
    candidates = [source / name for name in _PICTURE_FOLDERS]
    candidates += [parent / "images" for parent in source.resolve().parents[:3]]
    pictures = next(
        (folder for folder in candidates if any(listed_file(folder, name).is_file() for name in names)), None
    )
    if pictures is None:
        raise PicturesNotFound(
            f"Cannot find the COLMAP model's pictures, such as {names[0]}. Put them in {source / 'images'}."
        )
    capture = Capture("colmap", points=model.points, colours=model.colours)
    for name, image in zip(names, model.images, strict=True):
        if info := capture.inspect(name, path := listed_file(pictures, name)):
            capture.add_posed(Shot(name, path, info, pose=image.pose), image.lens)
    return _without_repeats(capture, source)


def read_transforms_scene(path: Path) -> Capture:
    transforms, capture = read_transforms(path), Capture("transforms")
    files = [_picture_path(path.parent, frame) for frame in transforms.frames]
    # Names start below the folder that holds all of the pictures that exist.
    folder = Path(os.path.commonpath([file.parent for file in files if file.is_file()] or [path.parent.absolute()]))
    has_training_list = any(frame.split == "train" for frame in transforms.frames)
    for frame, file in zip(transforms.frames, files, strict=True):
        name = _name_below(folder, file)
        if frame.split is None and has_training_list:
            capture.left_out[name] = "it is in none of the dataset's splits; add it to train_filenames to use it"
        else:
            _add_frame(capture, name, file, frame, path.parent)
    if transforms.points_path and (points_path := listed_file(path.parent, transforms.points_path)).is_file():
        capture.points, capture.colours = read_points(points_path)
    elif transforms.points_path:
        progress.note(f"{path} names the points {transforms.points_path}, which are missing. Going on without them.")
    return _without_repeats(capture, path)


def read_blender_scene(source: Path) -> Capture:
    capture, seen = Capture("blender"), set()
    for split in _SPLITS:
        path = source / f"transforms_{split}.json"
        for frame in read_transforms(path).frames if path.is_file() else []:
            file = _picture_path(source, frame)
            if file not in seen:  # some scenes list the same pictures under two splits
                seen.add(file)
                _add_frame(capture, _name_below(_absolute(source), file), file, replace(frame, split=split), source)
    return _without_repeats(capture, source)


def _absolute(path: Path) -> Path:
    """Without "..", but with links left alone: a link's own name is the picture's name."""
    return Path(os.path.normpath(path.absolute()))


def _name_below(folder: Path, file: Path) -> str:
    return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else f"{file.parent.name}/{file.name}"


def _picture_path(folder: Path, frame: Frame) -> Path:
    """Blender scenes and instant-ngp leave the suffix out."""
    candidates = [_absolute(listed_file(folder, frame.file_path + suffix)) for suffix in ("", *SUFFIXES)]
    return next((path for path in candidates if path.is_file()), candidates[0])


def _add_frame(capture: Capture, name: str, file: Path, frame: Frame, folder: Path) -> None:
    if (info := capture.inspect(name, file)) is None:
        return
    masks = (listed_file(folder, frame.mask_path),) if frame.mask_path else ()
    if masks and not masks[0].is_file():
        raise NvsError(f'The mask {masks[0]} is missing. Restore it, or remove its "mask_path".')
    dynamic_mask = file.with_name(f"dynamic_mask_{file.stem}.png")
    shot = Shot(
        name,
        file,
        info,
        pose=frame.pose,
        masks=masks,
        inverted_masks=(dynamic_mask,) if dynamic_mask.is_file() else (),
        split=frame.split,
        time=frame.time,
        depth_bounds=frame.depth_bounds,
    )
    capture.add_posed(shot, frame.lens(info.width, info.height), size_is_stated="w" in frame.intrinsics)


def _without_repeats(capture: Capture, source: Path) -> Capture:
    by_name: dict[str, Shot] = {}
    for shot in capture.shots:
        first = by_name.setdefault(shot.name, shot)
        if first.lens != shot.lens or not np.array_equal(first.pose, shot.pose):  # type: ignore[arg-type]
            raise NvsError(f"{source} gives {shot.name} two different cameras. Remove one of them.")
    capture.shots = list(by_name.values())
    return capture
