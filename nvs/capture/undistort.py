"""From a shot to a project's picture: resized, seen through a pinhole, and upright."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from nvs.capture.masks import read_mask
from nvs.capture.shots import Shot
from nvs.errors import NvsError
from nvs.formats.pictures import SUFFIXES, copy_without_metadata, read_picture, write_picture
from nvs.geometry.camera import Camera
from nvs.geometry.lens import Lens
from nvs.project.views import View

_QUARTER_TURN = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Layers:
    """A shot's pixels, turned like `Shot.size`."""

    pixels: np.ndarray  # uint8 [height, width, 3 or 4]
    keep: np.ndarray | None  # uint8 [height, width], 0 where the picture is to be ignored and 255 elsewhere
    verbatim_suffixes: tuple[str, ...]  # under these, the shot's file holds just these pixels


def read_layers(shot: Shot, max_size: int) -> Layers:
    """Decode a shot and its masks, shrunk to at most `max_size` pixels a side. An object mask becomes alpha."""
    picture = read_picture(shot.path)
    pixels = picture.pixels
    if not shot.posed_as_stored and (shot.info.turns or shot.info.mirrored):
        pixels = shot.info.stand_upright(pixels)
    scale = min(1, max_size / max(shot.size))
    size = max(1, round(shot.size[0] * scale)), max(1, round(shot.size[1] * scale))
    if shot.object_mask is not None:
        alpha = _resized(read_mask(shot.object_mask, shot), shot.size)
        pixels = np.dstack([pixels[..., :3], np.minimum(alpha, pixels[..., 3]) if pixels.shape[-1] == 4 else alpha])
    if size != shot.size:
        pixels = _straight(_resized(_premultiplied(pixels), size))
    kept = [read_mask(path, shot) > 127 for path in shot.masks]
    kept += [read_mask(path, shot) == 0 for path in shot.inverted_masks]
    keep = np.min([_whole(_resized(mask.astype(np.uint8) * 255, size)) for mask in kept], axis=0) if kept else None
    return Layers(pixels, keep, picture.verbatim_suffixes if pixels is picture.pixels else ())


def write_view(shot: Shot, stem: str, folder: Path, max_size: int, with_mask: bool) -> tuple[View, bool]:
    """Write a posed shot into `folder`'s images/ and masks/. Also tells whether its picture marks empty space."""
    assert shot.lens is not None and shot.pose is not None
    layers = read_layers(shot, max_size)
    pixels, keep = layers.pixels, layers.keep
    lens = shot.lens.resized(pixels.shape[1], pixels.shape[0])
    if not lens.is_pinhole:
        sources = _source_pixels(lens)
        pixels = _straight(_remapped(_premultiplied(pixels), sources, cv2.INTER_CUBIC))
        keep = None if keep is None else _whole(_remapped(keep, sources, cv2.INTER_LINEAR))
        lens = pinhole_within(lens)
    camera = Camera(lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy, shot.pose)
    for _ in range(shot.info.turns if shot.posed_as_stored and not shot.info.mirrored else 0):
        camera, pixels, keep = _turned(camera), np.rot90(pixels), None if keep is None else np.rot90(keep)

    has_alpha, suffix = pixels.shape[-1] == 4, PurePosixPath(shot.name).suffix
    if suffix.lower() not in ((".png",) if has_alpha else SUFFIXES):
        suffix = ".png"
    name = stem + suffix
    picture_path, mask_path = folder / "images" / name, folder / "masks" / f"{stem}.png" if with_mask else None
    if pixels is layers.pixels and suffix.lower() in layers.verbatim_suffixes:
        copy_without_metadata(shot.path, picture_path)
    else:
        write_picture(picture_path, pixels)
    if mask_path is not None:
        write_picture(mask_path, np.full(pixels.shape[:2], 255, np.uint8) if keep is None else keep)
    return View(name, camera, picture_path, mask_path, shot.split, shot.time, shot.depth_bounds), has_alpha


@lru_cache(maxsize=64)
def pinhole_within(lens: Lens) -> Lens:
    """A pinhole of the same size and focal length, zoomed in only as far as it takes to see no border."""
    width, height = lens.width, lens.height
    along = np.linspace(0, 1, 65)
    edges = [(along, 0 * along), (along, 0 * along + 1), (0 * along, along), (0 * along + 1, along)]
    border = np.concatenate([np.stack(edge, axis=-1) for edge in edges]) * (width - 1, height - 1) + 0.5
    spokes = along[1:, None, None] * lens.plane(border)  # [steps, border, 2], from the axis outwards

    def fits(zoom: float) -> bool:
        pixels = lens.pixels(spokes / zoom)
        inside = np.all((pixels[-1] >= 0.499) & (pixels[-1] <= (width - 0.499, height - 0.499)))
        # Polynomials fold back beyond the field that they were fitted on.
        return bool(inside and np.all(np.diff(np.linalg.norm(lens.plane(pixels), axis=-1), axis=0) >= 0))

    zoom = next((float(zoom) for zoom in 1.001 ** np.arange(1400) if fits(zoom)), None)
    if zoom is None:
        raise NvsError(f"A {lens.model} camera's distortion is too strong to undo. Estimate the source's poses again.")
    return replace(lens, model="PINHOLE", fx=lens.fx * zoom, fy=lens.fy * zoom, coefficients=())


@lru_cache(maxsize=2)
def _source_pixels(lens: Lens) -> np.ndarray:
    """Where to read each pixel of the pinhole: float32 [height, width, 2], with OpenCV's whole-number centres."""
    centres = np.stack(np.meshgrid(np.arange(lens.width), np.arange(lens.height)), axis=-1) + 0.5
    return (lens.pixels(pinhole_within(lens).plane(centres)) - 0.5).astype(np.float32)


def _turned(camera: Camera) -> Camera:
    """The camera of the picture turned a quarter anticlockwise."""
    pose = camera.pose @ _QUARTER_TURN
    return Camera(camera.height, camera.width, camera.fy, camera.fx, camera.cy, camera.width - camera.cx, pose)


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if size[0] < pixels.shape[1] else cv2.INTER_LINEAR)


def _remapped(pixels: np.ndarray, sources: np.ndarray, interpolation: int) -> np.ndarray:
    return cv2.remap(pixels, sources[..., 0], sources[..., 1], interpolation, borderMode=cv2.BORDER_REPLICATE)


def _whole(keep: np.ndarray) -> np.ndarray:
    """Keep only the pixels that took nothing from an ignored one."""
    return (keep == 255).astype(np.uint8) * 255


def _premultiplied(pixels: np.ndarray) -> np.ndarray:
    """Weigh colours by alpha, so that resampling does not bleed the colour of empty space into the object."""
    if pixels.shape[-1] == 3:
        return pixels
    weighted = pixels.astype(np.float32)
    weighted[..., :3] *= weighted[..., 3:] / 255
    return weighted


def _straight(weighted: np.ndarray) -> np.ndarray:
    if weighted.shape[-1] == 3:
        return weighted
    weighted[..., :3] *= 255 / np.maximum(weighted[..., 3:], 0.5)
    return np.rint(weighted.clip(0, 255)).astype(np.uint8)
