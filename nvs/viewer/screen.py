"""One visitor's picture: coarse while the camera moves, and then sharper until it has all the window's pixels."""

import math
from dataclasses import replace
from time import perf_counter

import cv2
import numpy as np
import viser

from nvs.geometry.camera import Camera
from nvs.models.base import Viewpoint
from nvs.rendering.pictures import Painter
from nvs.viewer.canvas import Canvas
from nvs.viewer.space import Space, is_sound

LONGEST_SIDE = 2048

_SETTLE_SECONDS = 0.2  # without a change, after which the camera counts as at rest
_LONGEST_WAIT = 0.6  # seconds for one picture at rest, during which the camera's next move goes unanswered
_QUALITY_MOVING, _QUALITY_AT_REST = 75, 95


class Screen:
    def __init__(self, client: viser.ClientHandle, space: Space, canvas: Canvas) -> None:
        self._client, self._space, self._canvas = client, space, canvas
        self._asked: tuple[float, ...] = ()
        self._camera: Camera | None = None  # at the window's size; None if nothing is to be drawn
        self._moved_at = 0.0
        self._picture = np.zeros((0, 0, 3), np.uint8)
        self._rate = 0.0  # pixels a second, in the last drawing
        self._sharp_rows = 0

    def follow(self) -> bool:
        """Send a quick picture if the camera or the canvas has changed, and say whether it had."""
        seen, painter = self._client.camera, self._canvas.painter
        asked = (*seen.wxyz, *seen.position, seen.fov, seen.image_width, seen.image_height, self._canvas.edition)
        is_hidden = min(seen.image_width, seen.image_height) < 1
        if asked == self._asked or is_hidden or not is_sound(seen):
            return False
        self._asked, self._camera, self._sharp_rows = asked, None, 0
        if painter is None:
            self._client.scene.set_background_image(None)
            return True
        camera = self._space.seen_by(seen).camera(seen.image_width, seen.image_height)
        camera = camera.scaled(min(1, LONGEST_SIDE / max(camera.width, camera.height)))
        began, coarse = perf_counter(), _within(camera, self._canvas.pace.pixels)
        self._send(self._draw(painter, coarse), _QUALITY_MOVING)
        self._camera, self._moved_at = camera, perf_counter()
        self._canvas.pace.record(coarse.width * coarse.height, self._moved_at - began)
        return True

    def sharpen(self) -> bool:
        """Take the next step towards the full picture, if one is due. A slow model gets there band by band."""
        camera, painter = self._at_rest(), self._canvas.painter
        if camera is None or painter is None or self._sharp_rows == camera.height:
            return False
        self._camera = None  # until this has worked, so that a failure is not repeated for ever
        larger = _within(camera, self._rate * _LONGEST_WAIT)
        if not self._sharp_rows and (larger is camera or larger.height > 1.3 * len(self._picture)):
            self._send(self._draw(painter, larger), _QUALITY_AT_REST)
            self._sharp_rows = camera.height if larger is camera else 0
        else:
            top = self._sharp_rows
            rows = min(math.ceil(self._rate * _LONGEST_WAIT / 2 / camera.width), camera.height - top)
            picture = cv2.resize(self._picture, (camera.width, camera.height))
            picture[top : top + rows] = self._draw(painter, replace(camera, height=rows, cy=camera.cy - top))
            self._send(picture, _QUALITY_AT_REST)
            self._sharp_rows += rows
        self._camera = camera
        return True

    def refresh(self) -> bool:
        """For a model in training: draw it again, as large as can be done at once."""
        camera, painter = self._at_rest(), self._canvas.painter
        if camera is None or painter is None:
            return False
        self._camera = None
        self._send(self._draw(painter, _within(camera, self._rate * _LONGEST_WAIT / 2)), _QUALITY_AT_REST)
        self._camera = camera
        return True

    def _at_rest(self) -> Camera | None:
        return self._camera if perf_counter() - self._moved_at > _SETTLE_SECONDS else None

    def _draw(self, painter: Painter, camera: Camera) -> np.ndarray:
        began = perf_counter()
        picture = painter(Viewpoint(camera))
        self._rate = camera.width * camera.height / (perf_counter() - began)
        return picture

    def _send(self, picture: np.ndarray, quality: int) -> None:
        self._picture = picture
        self._client.scene.set_background_image(picture, "jpeg", jpeg_quality=quality)
        self._client.flush()


def _within(camera: Camera, pixels: float) -> Camera:
    """The camera itself if it has no more pixels than that."""
    share = pixels / (camera.width * camera.height)
    return camera if share >= 1 else camera.scaled(math.sqrt(share))
