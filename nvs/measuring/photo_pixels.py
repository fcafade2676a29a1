"""This module reads places that are given as PHOTO:X,Y, and draws them so that the user can check them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nvs.errors import NvsError
from nvs.formats.images.photos import allow_large_images, read_image, read_info
from nvs.project.directory import Project
from nvs.project.views import View, view_named

_PIXEL = re.compile(r"(.+):\s*(\d{1,9}(?:\.\d*)?)\s*,\s*(\d{1,9}(?:\.\d*)?)\s*", re.DOTALL)
_PATCH = 41  # the side, in pixels, of the patches that show whether a photo's pixel was found in the project's copy
_MIN_NCC = 0.8
_TILE, _TILE_SHARE = 320, 0.12  # a tile's side in pixels, and the share of the photo's long side that it shows


@dataclass(frozen=True, eq=False)
class PhotoPixel:
    view: View
    pixel: np.ndarray  # [2] in the view's picture


def parse_pixel(project: Project, option: str, text: str) -> PhotoPixel:
    """PHOTO is a view's name, or else the path of the file in which the pixel was read, such as the original photo."""
    if (parts := _PIXEL.fullmatch(text)) is None:
        raise NvsError(f"{option} must be a photo and a pixel, such as {project.views[0].name}:640,410, not {text!r}.")
    file, pixel = Path(parts[1]), np.array([float(parts[2]), float(parts[3])]) + 0.5
    view = view_named(project.views, parts[1])
    if file.is_file() and not file.samefile(view.picture_path):
        return PhotoPixel(view, _from_original(file, pixel, view))
    remedy = "Read the pixel in that picture, or give the path of the original photo in which you read it."
    _check_inside(pixel, view.camera.width, view.camera.height, view.picture_path, remedy)
    return PhotoPixel(view, pixel)


def draw_places(rows: Sequence[Sequence[PhotoPixel]]) -> np.ndarray:
    """Return uint8 [H, W, 3], with a row of enlarged tiles for each place, and a cross at each of its pixels."""
    sheet = Image.new("RGB", (_TILE * max(map(len, rows)), _TILE * len(rows)), "white")
    for row, pixels in enumerate(rows):
        for column, each in enumerate(pixels):
            sheet.paste(_tile(each), (_TILE * column, _TILE * row))
    return np.array(sheet)


def _from_original(file: Path, pixel: np.ndarray, view: View) -> np.ndarray:
    """Carry a pixel [2] into the view's picture, which `process` shrank and undistorted, by dense optical flow."""
    with allow_large_images():
        original = read_info(file).apply_orientation(read_image(file).pixels)
    height, width = original.shape[:2]
    _check_inside(pixel, width, height, file, "Give X from its left and Y from its top.")
    size = view.camera.width, view.camera.height
    source, target = (cv2.cvtColor(each[..., :3], cv2.COLOR_RGB2GRAY) for each in (original, view.read_unmasked()))
    source = cv2.resize(source, size, interpolation=cv2.INTER_AREA)
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM).calc(source, target, None)  # type: ignore[call-overload]
    start = pixel * size / (width, height)
    end = start + flow[int(start[1]), int(start[0])]
    first, second = (
        cv2.getRectSubPix(picture, (_PATCH, _PATCH), (place - 0.5).tolist())
        for picture, place in ((source, start), (target, end))
    )
    if not cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED).item() > _MIN_NCC:
        raise NvsError(f"That pixel of {file} cannot be found in {view.picture_path}. Read it in the latter.")
    return end


def _check_inside(pixel: np.ndarray, width: int, height: int, picture: Path, remedy: str) -> None:
    if (pixel >= (width, height)).any():
        x, y = pixel - 0.5
        raise NvsError(f"The pixel {x:g},{y:g} is outside {picture}, which is {width}x{height}. {remedy}")


def _tile(place: PhotoPixel) -> Image.Image:
    reach, middle = _TILE_SHARE * max(place.view.camera.width, place.view.camera.height) / 2, _TILE / 2
    extent = (*(place.pixel - reach), *(place.pixel + reach))
    picture = Image.fromarray(place.view.read_unmasked())
    tile = picture.transform((_TILE, _TILE), Image.Transform.EXTENT, extent, Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(tile)
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        draw.line([middle + 5 * x, middle + 5 * y, middle + 30 * x, middle + 30 * y], "magenta", 2)
    draw.text((6, 4), place.view.name, "white", ImageFont.load_default(15), stroke_width=2, stroke_fill="black")
    draw.rectangle([0, 0, _TILE - 1, _TILE - 1], outline="white")
    return tile
