"""Masks are attached to their shots, and read in the orientation in which they were drawn."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from nvs import progress
from nvs.capture.loaders.auxiliary import image_size
from nvs.capture.loaders.listing import list_folder, suffix_of
from nvs.capture.loaders.mask_pairing import pair_masks
from nvs.capture.shots import Capture, Shot, is_whole_reduction, same_shape, some_of
from nvs.errors import NvsError
from nvs.formats.images.metadata import ImageInfo
from nvs.formats.images.photos import SUFFIXES, UnreadableImage, read_image, read_info
from nvs.formats.names import fold_name

_MAX_LABEL = 100  # a mask that is no brighter numbers its objects
_IGNORE = "a mask, black where its picture is to be ignored"
_COMPARED, _COMPARED_SIZE = 8, 256  # images, and pixels a side, when masks are compared with edges
_MIN_EDGE_RATIO = 2  # times as strong, for the edges under one orientation of the masks to decide


def attach_own_masks(capture: Capture, reserved: list[Path]) -> None:
    """Use a posed dataset's masks/ as black = ignore, unless the user has named that folder, or one in it.

    Some datasets outline their subject in this way. Ignoring the rest is safe for those too, whereas taking a
    passer-by for empty space would not be.
    """
    assert capture.dataset is not None
    for folder in sorted(path for path in capture.dataset.iterdir() if fold_name(path.name) in ("masks", "mask")):
        is_named = any(Path(os.path.realpath(each)).is_relative_to(os.path.realpath(folder)) for each in reserved)
        if is_named or not folder.is_dir():
            continue
        if any(folder in shot.path.parents for shot in capture.shots):  # The photos are of a mask.
            continue
        if _fits_only_originals(capture, folder):
            reason = "it is a mask of the originals in input/, and does not fit the undistorted pictures that are used"
            for name in list_folder(folder).files:
                capture.pass_over(folder / name, reason, folder)
        elif found := pair_masks(capture, folder, _IGNORE, is_given=False):
            _add_ignore_masks(capture, found)
            capture.notes.append(
                f"Using the {len(found)} masks in {folder}: what is black in them is ignored. If black is empty space, "
                "give that folder as --object-masks; to do without them, rename it."
            )


def attach_masks(capture: Capture, masks: Path | None, object_masks: Path | None) -> None:
    """Add the masks in the folders that the user has named, and settle which way round all masks are drawn."""
    if object_masks is not None:
        found = pair_masks(capture, object_masks, "a mask, black where there is empty space")
        # One image with its background would contradict all of those that show empty space there.
        if without := [shot.name for shot in capture.shots if shot.name not in found]:
            raise NvsError(f"{object_masks} has no mask for {some_of(without)}. Every picture needs an object mask.")
        for index, shot in enumerate(capture.shots):
            # If the dataset names the same file as what to ignore, nothing would be learned of the empty space.
            others = tuple(path for path in shot.masks if not path.samefile(found[shot.name]))
            capture.shots[index] = replace(shot, masks=others, object_mask=found[shot.name])
    if masks is not None:
        found = pair_masks(capture, masks, _IGNORE)
        if without := [shot.name for shot in capture.shots if shot.name not in found]:
            progress.note(f"Used whole, for want of a mask: {some_of(without)}.")
        _add_ignore_masks(capture, found)
    _choose_orientation(capture)


def read_mask(path: Path, shot: Shot) -> np.ndarray:
    """Read a mask as uint8 [height, width], oriented like `shot.size` but at its own resolution."""
    if path == shot.path:  # instant-ngp's white_transparent and black_transparent
        colors = read_image(path, labels=True).pixels[..., :3]
        is_empty = np.any([(colors == level).all(-1) for level in shot.transparent], axis=0)
        return _orient(np.where(is_empty, 0, 255).astype(np.uint8), shot, is_stored=True)
    mask, info = _read_levels(path)
    if _has_orientation(info):  # The mask has an EXIF orientation of its own, and so says which way it is meant.
        mask, is_stored = info.apply_orientation(mask), False
    else:
        by_shape = _stored_by_shape(info, shot)
        is_stored = shot.posed_as_stored != (path in shot.turned_masks) if by_shape is None else by_shape
    turned = _orient(mask, shot, is_stored=is_stored)
    if not same_shape((turned.shape[1], turned.shape[0]), shot.size):
        raise NvsError(
            f"The mask {path} is {mask.shape[1]}x{mask.shape[0]}, but {shot.name} is "
            f"{shot.info.upright_size[0]}x{shot.info.upright_size[1]}. Give it the shape of its picture."
        )
    return turned


def _read_levels(path: Path) -> tuple[np.ndarray, ImageInfo]:
    """Return the mask as it is stored, as uint8 [height, width] from black to white, and the file's header."""
    try:
        pixels, info = read_image(path, labels=True).pixels, read_info(path)
    except UnreadableImage as error:
        raise NvsError(f"Cannot use the mask {path}: {error.reason}.") from error
    mask = pixels[..., :3].max(-1)
    if pixels.shape[-1] == 4:  # a cut-out, or black strokes on a clear layer
        alpha = pixels[..., 3]
        mask = alpha if mask[alpha > 127].any() else 255 - alpha
    if mask.max() <= _MAX_LABEL:
        mask = (mask > 0).astype(np.uint8) * 255
    elif mask.max() < 255:
        mask = np.rint(mask * (255 / mask.max())).astype(np.uint8)
    return mask, info


def _has_orientation(info: ImageInfo) -> bool:
    return bool(info.turns or info.mirrored)


def _orient(mask: np.ndarray, shot: Shot, *, is_stored: bool) -> np.ndarray:
    """Orient a mask like `shot.size`. It lies like its image's stored pixels, or else like the upright image."""
    if is_stored == shot.posed_as_stored:
        return mask
    return shot.info.apply_orientation(mask) if is_stored else shot.info.undo_orientation(mask)


def _stored_by_shape(mask: ImageInfo, shot: Shot) -> bool | None:
    """Tell whether a mask lies like the stored pixels and not like the upright image, if its shape shows that."""
    as_stored = same_shape((mask.width, mask.height), (shot.info.width, shot.info.height))
    return as_stored if as_stored != same_shape((mask.width, mask.height), shot.info.upright_size) else None


def _choose_orientation(capture: Capture) -> None:
    """Decide, for each folder of masks, whether they were drawn on the stored pixels or on the upright images.

    Editors and OpenCV apply a photo's EXIF orientation, while Pillow and COLMAP do not. After a half turn or a
    mirroring, a mask's shape cannot tell which made it. Then the shapes of the other masks in its folder decide;
    failing those, the orientation in which the outlines follow the images' edges; and failing that, the poses' own.
    """
    votes, open_cases = defaultdict(set), defaultdict(list)
    for shot in (shot for shot in capture.shots if _has_orientation(shot.info)):
        for path in set(shot.files) - {shot.path}:
            try:
                info = read_info(path)
            except UnreadableImage:
                continue  # It is refused when it is read.
            if not _has_orientation(info) and (is_stored := _stored_by_shape(info, shot)) is not None:
                votes[path.parent].add(is_stored)
            elif not _has_orientation(info):
                open_cases[path.parent].append((shot, path))
    turned = set()
    for folder, cases in open_cases.items():
        is_stored = votes[folder].pop() if len(votes[folder]) == 1 else _stored_by_edges(cases)
        if is_stored is None:
            way = "stored pixels, as the poses are" if cases[0][0].posed_as_stored else "upright pictures"
            progress.note(
                f"Nothing tells which way round the masks of {some_of(shot.name for shot, _ in cases)} are meant, "
                f"since EXIF turns these pictures. They are taken to be drawn on the {way}. Check them in the project."
            )
        else:
            turned |= {(shot.name, path) for shot, path in cases if is_stored != shot.posed_as_stored}
    for index, shot in enumerate(capture.shots):
        if paths := frozenset(path for path in shot.files if (shot.name, path) in turned):
            capture.shots[index] = replace(shot, turned_masks=paths)


def _stored_by_edges(cases: list[tuple[Shot, Path]]) -> bool | None:
    """Compare the images' gradients along the masks' outlines, with each image as stored and stood upright."""

    def gradient(pixels: np.ndarray) -> np.ndarray:
        small = cv2.resize(pixels, (_COMPARED_SIZE, _COMPARED_SIZE), interpolation=cv2.INTER_AREA)
        spread = cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
        return np.atleast_3d(spread).max(-1).astype(np.float64)

    stored = upright = 0.0
    for shot, path in cases[:: -(-len(cases) // _COMPARED)]:
        try:
            edges = gradient(read_image(shot.path, _COMPARED_SIZE).pixels)
        except UnreadableImage:
            continue  # It is left out when the photos are read.
        outline = gradient(_read_levels(path)[0])
        stored += float(np.sum(outline * edges))
        upright += float(np.sum(outline * shot.info.apply_orientation(edges)))
    return stored > upright if max(stored, upright) > _MIN_EDGE_RATIO * min(stored, upright) else None


def _fits_only_originals(capture: Capture, folder: Path) -> bool:
    """Tell whether the masks have the size of the photos in input/, from which the dataset's were undistorted."""
    shot = capture.shots[0]
    original = image_size(folder.with_name("input") / shot.name)
    if original == (0, 0) or is_whole_reduction((shot.info.width, shot.info.height), original):
        return False
    masks = [name for name in list_folder(folder).files if suffix_of(name) in SUFFIXES]
    return bool(masks) and image_size(folder / masks[0]) == original


def _add_ignore_masks(capture: Capture, found: dict[str, Path]) -> None:
    capture.shots = [
        replace(shot, masks=(*shot.masks, found[shot.name])) if shot.name in found else shot for shot in capture.shots
    ]
