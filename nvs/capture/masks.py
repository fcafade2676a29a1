"""Finding the mask of each picture, and reading it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from nvs import progress
from nvs.capture.shots import Capture, Shot, same_shape, some_of
from nvs.capture.sources import list_files
from nvs.errors import NvsError
from nvs.formats.names import folded
from nvs.formats.pictures import SUFFIXES, UnreadablePicture, read_info, read_picture

_MOST_LABELS = 100  # a mask that is no brighter numbers its objects


def attach_masks(capture: Capture, masks: Path | None, object_masks: Path | None) -> None:
    if masks is not None:
        found = _pair(capture.shots, masks)
        if without := [shot.name for shot in capture.shots if shot.name not in found]:
            progress.note(f"Used whole, for want of a mask: {some_of(without)}.")
        capture.shots = [
            replace(shot, masks=(*shot.masks, found[shot.name])) if shot.name in found else shot
            for shot in capture.shots
        ]
    if object_masks is not None:
        found = _pair(capture.shots, object_masks)
        # One picture with its background would contradict all of those that show empty space there.
        if without := [shot.name for shot in capture.shots if shot.name not in found]:
            raise NvsError(f"{object_masks} has no mask for {some_of(without)}. Every picture needs an object mask.")
        capture.shots = [replace(shot, object_mask=found[shot.name]) for shot in capture.shots]


def read_mask(path: Path, shot: Shot) -> np.ndarray:
    """uint8 [height, width] from black to white, turned like `shot.size` but at its own resolution."""
    try:
        pixels = read_info(path).stand_upright(read_picture(path, labels=True).pixels)
    except UnreadablePicture as error:
        raise NvsError(f"Cannot use the mask {path}: {error.reason}.") from error
    mask = pixels[..., :3].max(-1)
    if pixels.shape[-1] == 4:  # a cut-out, or black strokes on a clear layer
        alpha = pixels[..., 3]
        mask = alpha if mask[alpha > 127].any() else 255 - alpha
    if mask.max() <= _MOST_LABELS:
        mask = (mask > 0).astype(np.uint8) * 255
    elif mask.max() < 255:
        mask = np.rint(mask * (255 / mask.max())).astype(np.uint8)
    size = mask.shape[1], mask.shape[0]
    if same_shape(size, shot.size):
        return mask
    if same_shape(size[::-1], shot.size) and shot.info.turns % 2:  # made with the other reading of the EXIF rotation
        return np.rot90(mask, -shot.info.turns).copy() if shot.posed_as_stored else shot.info.stand_upright(mask)
    raise NvsError(
        f"The mask {path} is {size[0]}x{size[1]}, but {shot.name} is {shot.size[0]}x{shot.size[1]}. "
        "Give it the shape of its picture."
    )


def _pair(shots: list[Shot], folder: Path) -> dict[str, Path]:
    if not folder.is_dir():
        raise NvsError(f"{folder} is not a folder. Give the folder that holds the masks.")
    files = {folded(path.relative_to(folder).as_posix()): path for path in list_files(folder, [])}
    found = {}
    for shot in shots:
        if path := next((files[name] for name in _mask_names(shot.name) if name in files), None):
            found[shot.name] = path
    if {path.resolve() for path in found.values()} & {shot.path.resolve() for shot in shots}:
        raise NvsError(f"{folder} holds the pictures themselves. Put the masks in a folder of their own.")
    if not found:
        example = PurePosixPath(shots[0].name)
        raise NvsError(
            f"No mask in {folder} belongs to a picture. "
            f"Call the mask of {example} either {example}.png or {example.with_suffix('.png')}."
        )
    return found


def _mask_names(name: str) -> Iterator[str]:
    path = PurePosixPath(folded(name))
    for start in (path, path.with_suffix("")):
        yield from (f"{start}{suffix}" for suffix in SUFFIXES)
