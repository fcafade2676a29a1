"""A shot is resized, undistorted to a pinhole, stood upright and written as a view. A panorama gives several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path, PurePosixPath

import cv2
import numpy as np

from nvs.capture.images import panoramas
from nvs.capture.images.masks import read_mask
from nvs.capture.shots import Shot, view_stems
from nvs.errors import NvsError
from nvs.formats.images.metadata import copy_without_metadata
from nvs.formats.images.photos import JPEG_SUFFIXES, LOSSY_SUFFIXES, read_image, write_image
from nvs.geometry.camera import Camera
from nvs.geometry.lens import Lens
from nvs.project.views import View

_TRACE_OF_ALPHA = 1e-3  # of 255
_QUARTER_TURN = np.array([[0.0, 1, 0, 0], [-1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


@dataclass(frozen=True, eq=False)
class Layers:
    """A shot's pixels, oriented like `Shot.size`."""

    pixels: np.ndarray  # uint8 [height, width, 3 or 4]
    keep: np.ndarray | None  # uint8 [height, width], 0 where the image is to be ignored and 255 elsewhere
    copyable_suffixes: tuple[str, ...]  # with these suffixes, a copy of the shot's file holds exactly these pixels

    @property
    def usable(self) -> np.ndarray:
        """Return where the image is neither ignored nor empty space, bool [height, width]."""
        kept = np.ones(self.pixels.shape[:2], bool) if self.keep is None else self.keep > 0
        return kept & (self.pixels[..., 3] > 127) if self.pixels.shape[-1] == 4 else kept


def fitted_size(shot: Shot, max_size: int) -> tuple[int, int]:
    scale = min(1, max_size / max(shot.size))
    return max(1, round(shot.size[0] * scale)), max(1, round(shot.size[1] * scale))


def read_layers(shot: Shot, max_size: int) -> Layers:
    """Decode a shot and its masks, shrunk to at most `max_size` pixels a side. An object mask becomes alpha."""
    decoded_image = read_image(shot.path, max_size)
    pixels = decoded_image.pixels
    if not shot.posed_as_stored and (shot.info.turns or shot.info.mirrored):
        pixels = shot.info.apply_orientation(pixels)
    size, decoded = fitted_size(shot, max_size), (pixels.shape[1], pixels.shape[0])
    if shot.object_mask is not None and (alpha := _resized(read_mask(shot.object_mask, shot), decoded)).min() < 255:
        pixels = np.dstack([pixels[..., :3], np.minimum(alpha, pixels[..., 3]) if pixels.shape[-1] == 4 else alpha])
    if size != decoded:
        pixels = _unpremultiplied(_resized(_premultiplied(pixels), size))
    kept = [read_mask(path, shot) > 127 for path in shot.masks]
    kept += [read_mask(path, shot) == 0 for path in shot.inverted_masks]
    keep = np.min([_fully_kept(_resized(mask.astype(np.uint8) * 255, size)) for mask in kept], axis=0) if kept else None
    return Layers(pixels, keep, decoded_image.copyable_suffixes if pixels is decoded_image.pixels else ())


def view_names(shot: Shot) -> list[str]:
    """Return what the shot's views would be called, if no other shot claimed those names."""
    name = PurePosixPath(shot.name)
    faces = range(len(panoramas.FACES))
    return [str(name.with_stem(f"{name.stem}_{face}")) for face in faces] if shot.is_panorama else [shot.name]


def stems_by_shot(shots: Sequence[Shot]) -> dict[str, list[str]]:
    """Return for each shot's name the names of its views, without their suffix."""
    stems = iter(view_stems([name for shot in shots for name in view_names(shot)]))
    return {shot.name: [next(stems) for _ in view_names(shot)] for shot in shots}


def write_views(shot: Shot, stems: list[str], folder: Path, max_size: int, with_mask: bool) -> tuple[list[View], bool]:
    """Write a posed shot into `folder`'s images/ and masks/. Also return whether it has alpha."""
    layers = read_layers(shot, panoramas.max_useful_width(max_size) if shot.is_panorama else max_size)
    has_alpha, suffix, views = layers.pixels.shape[-1] == 4, PurePosixPath(shot.name).suffix, []
    if suffix.lower() not in ((".png",) if has_alpha else (".png", *JPEG_SUFFIXES)):
        suffix = ".jpg" if suffix.lower() in LOSSY_SUFFIXES and not has_alpha else ".png"
    pinholes = _faces(shot, layers, max_size) if shot.is_panorama else [_undistorted(shot, layers)]
    panorama = shot.name if shot.is_panorama else None
    for stem, (camera, made) in zip(stems, pinholes, strict=True):
        name = stem + suffix
        image_path, mask_path = folder / "images" / name, folder / "masks" / f"{stem}.png" if with_mask else None
        if suffix.lower() in made.copyable_suffixes:
            copy_without_metadata(shot.path, image_path)
        else:
            write_image(image_path, made.pixels)
        if mask_path is not None:
            write_image(mask_path, np.full(made.pixels.shape[:2], 255, np.uint8) if made.keep is None else made.keep)
        stated = shot.split, shot.time, shot.depth_bounds, panorama
        views.append(View(name, camera, image_path, mask_path, *stated, exposure_value=shot.info.exposure_value))
    return views, has_alpha


def _undistorted(shot: Shot, layers: Layers) -> tuple[Camera, Layers]:
    assert shot.lens is not None and shot.pose is not None
    lens = shot.lens.resized(layers.pixels.shape[1], layers.pixels.shape[0])
    if not lens.is_pinhole:
        layers, lens = _remapped(layers, _undistortion_map(lens), cv2.BORDER_REPLICATE), pinhole_within(lens)
    camera = Camera(lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy, shot.pose)
    if margin := round(shot.margin * max(lens.width, lens.height)):
        camera, inner = camera.cut((margin, margin, lens.width - margin, lens.height - margin)), slice(margin, -margin)
        layers = Layers(layers.pixels[inner, inner], None if layers.keep is None else layers.keep[inner, inner], ())
    for _ in range(shot.info.turns if shot.posed_as_stored and not shot.info.mirrored else 0):
        camera = _rotated(camera)
        layers = Layers(np.rot90(layers.pixels), None if layers.keep is None else np.rot90(layers.keep), ())
    return camera, layers


def _faces(shot: Shot, layers: Layers, max_size: int) -> Iterator[tuple[Camera, Layers]]:
    lens = Lens.panorama(layers.pixels.shape[1], layers.pixels.shape[0])
    for face in range(len(panoramas.FACES)):
        camera, sources = panoramas.face_camera(lens, face, max_size), panoramas.face_map(lens, face, max_size)
        yield camera.at(shot.pose @ camera.pose), _remapped(layers, sources, cv2.BORDER_WRAP)


@lru_cache(maxsize=64)
def pinhole_within(lens: Lens) -> Lens:
    """Return a pinhole of the same size, zoomed in only as far as it takes to see no border."""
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
def _undistortion_map(lens: Lens) -> np.ndarray:
    """Return the map for `cv2.remap`, float32 [height, width, 2], in which pixel centres are whole numbers."""
    centres = np.stack(np.meshgrid(np.arange(lens.width), np.arange(lens.height)), axis=-1) + 0.5
    return (lens.pixels(pinhole_within(lens).plane(centres)) - 0.5).astype(np.float32)


def _rotated(camera: Camera) -> Camera:
    """Return the camera of the image after a quarter turn anticlockwise."""
    pose = camera.pose @ _QUARTER_TURN
    return Camera(camera.height, camera.width, camera.fy, camera.fx, camera.cy, camera.width - camera.cx, pose)


def _resized(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if size[0] < pixels.shape[1] else cv2.INTER_LINEAR)


def _remapped(layers: Layers, sources: np.ndarray, border: int) -> Layers:
    def remap(values: np.ndarray, interpolation: int) -> np.ndarray:
        return cv2.remap(values, sources, None, interpolation, borderMode=border)

    keep = None if layers.keep is None else _fully_kept(remap(layers.keep, cv2.INTER_LINEAR))
    return Layers(_unpremultiplied(remap(_premultiplied(layers.pixels), cv2.INTER_CUBIC)), keep, ())


def _fully_kept(keep: np.ndarray) -> np.ndarray:
    """Keep only the pixels that took nothing from an ignored one."""
    return (keep == 255).astype(np.uint8) * 255


def _premultiplied(pixels: np.ndarray) -> np.ndarray:
    """Weigh colours by alpha, so that resampling does not bleed the colour of empty space into the object.

    Empty space keeps a trace of weight, and so its colours: `nvs scale` finds printed markers there.
    """
    if pixels.shape[-1] == 3:
        return pixels
    weighted = pixels.astype(np.float32)
    weighted[..., 3] = weighted[..., 3].clip(_TRACE_OF_ALPHA)
    weighted[..., :3] *= weighted[..., 3:] / 255
    return weighted


def _unpremultiplied(weighted: np.ndarray) -> np.ndarray:
    if weighted.shape[-1] == 3:
        return weighted
    weighted[..., :3] *= 255 / np.maximum(weighted[..., 3:], _TRACE_OF_ALPHA / 2)
    return np.rint(weighted.clip(0, 255)).astype(np.uint8)
