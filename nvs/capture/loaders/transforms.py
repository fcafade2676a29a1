"""This loader reads the transforms.json of nerfstudio and instant-ngp, and Blender scenes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from nvs.capture.loaders.auxiliary import UNUSED_DEPTH
from nvs.capture.loaders.listing import Located, image_names, locate
from nvs.capture.shots import Capture, Shot, check_image_count, some_of
from nvs.errors import NvsError
from nvs.formats.cameras.transforms import Frame, Split, Transforms, read_transforms
from nvs.formats.images.depth import DATASET_SUFFIXES, MAX_STORED, DepthFiles
from nvs.formats.ply import read_points

REDUCED_FOLDERS = ("images_2", "images_4", "images_8")

_SPLITS: tuple[Split, ...] = ("train", "test", "val")


def read_transforms_scene(path: Path, source: Path) -> Capture:
    """`source` is the folder from which the report's names start."""
    capture = Capture("transforms", folder=source, dataset=path.parent)
    _add_files(capture, {path: read_transforms(path, skip_invalid=True)}, None)
    return without_repeats(capture, path)


def read_blender_scene(folder: Path, source: Path) -> Capture:
    files, seen = {}, set[str]()
    for split in _SPLITS:
        if (path := folder / f"transforms_{split}.json").is_file():
            transforms = read_transforms(path, skip_invalid=True)
            # Some scenes list the same images under two splits.
            frames = [replace(frame, split=split) for frame in transforms.frames if frame.file_path not in seen]
            seen.update(frame.file_path for frame in frames)
            files[path] = replace(transforms, frames=frames)
    capture = Capture("blender", folder=source, dataset=folder)
    _add_files(capture, files, folder)
    return without_repeats(capture, folder)


def name_images(capture: Capture, base: Path, located: Located, folder: Path | None) -> dict[str, str]:
    """Name each image that a dataset lists from `base`, relative to `folder` or else to their common folder."""
    check_image_count(len(located.found))
    capture.image_folder, names = image_names(base, located, folder)
    if located.moved:
        example = min(located.moved)
        capture.notes.append(
            f"{len(located.moved)} of the pictures are not where the dataset says, and were found by their names: "
            f"{example} is taken to be {located.paths[example]}."
        )
    return names


def without_repeats(capture: Capture, source: Path) -> Capture:
    by_name: dict[str, Shot] = {}
    for shot in capture.shots:
        first = by_name.setdefault(shot.name, shot)
        if first.lens != shot.lens or not np.array_equal(first.pose, shot.pose):  # type: ignore[arg-type]
            raise NvsError(f"{source} gives {shot.name} two different cameras. Remove one of them.")
        capture.left_out.pop(shot.name, None)  # It was listed once more, with a camera that is not valid.
    capture.shots = list(by_name.values())
    return capture


def _add_files(capture: Capture, files: dict[Path, Transforms], image_folder: Path | None) -> None:
    """Add the frames of several files, which all lie in one folder."""
    base, frames = next(iter(files)).parent, [frame for each in files.values() for frame in each.frames]
    listed = [frame.file_path for frame in frames] + [bad.file_path for each in files.values() for bad in each.invalid]
    # A focal length in pixels would not fit reduced images, unless the size that it refers to is stated.
    reduced = REDUCED_FOLDERS if all("w" in frame.intrinsics for frame in frames) else ()
    images = locate(base, listed, ("images", *reduced))
    names, taken = name_images(capture, base, images, image_folder), set(images.paths.values())
    mask_folders = ("masks", "masks_2", "masks_4", "masks_8")
    masks = locate(base, [frame.mask_path for frame in frames if frame.mask_path], mask_folders, taken)
    depths = locate(base, [frame.depth_path for frame in frames if frame.depth_path], (), taken)
    has_training_list = capture.kind == "transforms" and any(frame.split == "train" for frame in frames)
    for path, transforms in files.items():
        for invalid in transforms.invalid:
            cause = f"its frame in {path.name} is not valid: {invalid.cause}"
            capture.leave_out_invalid(names[invalid.file_path], images.paths[invalid.file_path], cause)
        for frame in transforms.frames:
            name, file = names[frame.file_path], images.paths[frame.file_path]
            depth = (
                _depth(capture, depths.paths[frame.depth_path], frame, transforms)
                if frame.depth_path in depths.found
                else None
            )
            if frame.split is None and has_training_list:
                reason = "it is in none of the dataset's splits; add it to train_filenames to use it"
                capture.leave_out(name, file, reason)
            else:
                _add_frame(capture, name, file, frame, transforms, masks, depth)
        _add_top_level(capture, path, transforms)


def _add_top_level(capture: Capture, path: Path, transforms: Transforms) -> None:
    unread = _quoted(transforms.unread_keys)
    capture.use(path, "camera poses and lenses" + (f" (keys that are not applied: {unread})" if unread else ""))
    if unread:
        capture.notes.append(f"These keys in {path.name} are not applied: {unread}.")
    if transforms.unmatched_splits:
        capture.notes.append(
            f"The splits in {path.name} list pictures that have no frame: {some_of(transforms.unmatched_splits)}."
        )
    if transforms.up is not None and capture.stated_up is None:
        capture.stated_up = np.array(transforms.up)
    if transforms.points_path and not len(capture.points):
        if (points := locate(path.parent, [transforms.points_path])).found:
            capture.points, capture.colors = read_points(points.paths[transforms.points_path])
            capture.use(points.paths[transforms.points_path], "sparse points")
        else:
            capture.notes.append(
                f"{path} names the points {transforms.points_path}, which are missing. Going on without them."
            )


def _depth(capture: Capture, path: Path, frame: Frame, transforms: Transforms) -> DepthFiles | None:
    if transforms.depth_unit is None:
        capture.pass_over(path, 'it is a depth map, and "enable_depth_loading" is false')
    elif frame.model != "POLYNOMIAL" or path.suffix.lower() not in DATASET_SUFFIXES:
        capture.pass_over(
            path, "it is a depth map, which is read only as PNG, .npy or OpenEXR, for a perspective camera"
        )
    else:
        capture.pass_over(path, UNUSED_DEPTH)  # This is undone when the depth is written.
        return DepthFiles(path, unit=transforms.depth_unit, max_depth=MAX_STORED)
    return None


def _add_frame(
    capture: Capture,
    name: str,
    file: Path,
    frame: Frame,
    transforms: Transforms,
    masks: Located,
    depth: DepthFiles | None,
) -> None:
    if (info := capture.inspect(name, file)) is None:
        return
    if frame.mask_path and frame.mask_path not in masks.found:
        raise NvsError(f'The mask {masks.paths[frame.mask_path]} is missing. Restore it, or remove its "mask_path".')
    # instant-ngp looks for these three beside each image.
    dynamic_masks = _beside(file, f"dynamic_mask_{file.stem}.png")
    alphas = _beside(file, f"{file.name}.alpha{file.suffix}", f"{file.stem}.alpha{file.suffix}")
    if transforms.loads_rays and _beside(file, f"rays_{file.stem}.dat"):
        remedy = 'if its camera is right without them, set "enable_ray_loading": false'
        capture.leave_out(name, file, f"its rays are given pixel by pixel; {remedy}")
        return
    shot = Shot(
        name,
        file,
        info if frame.exposure_value is None else replace(info, exposure_value=frame.exposure_value),
        pose=frame.pose,
        masks=(masks.paths[frame.mask_path],) if frame.mask_path else (),
        inverted_masks=dynamic_masks,
        object_mask=alphas[0] if alphas else file if transforms.transparent else None,
        transparent=transforms.transparent,
        split=frame.split,
        time=frame.time,
        depth_bounds=frame.depth_bounds,
        depth=depth,
    )
    capture.add_posed(shot, frame.lens(info.width, info.height), size_is_stated="w" in frame.intrinsics)


def _beside(file: Path, *names: str) -> tuple[Path, ...]:
    return tuple(path for path in map(file.with_name, names) if path.is_file())


def _quoted(keys: Sequence[str]) -> str:
    # A key with a slash in it is some file's path, which must not reach the report.
    return some_of((f'"{PureWindowsPath(key).name[:40]}"' for key in keys), 12)
