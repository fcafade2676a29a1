"""This module renders the viewer's images progressively: coarse while the camera moves, then at full size."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from time import perf_counter

import cv2
import numpy as np
import torch
import viser
from torch import Tensor

from nvs.geometry.box import OrientedBox
from nvs.geometry.camera import Camera
from nvs.geometry.selection import EVERYTHING, Selection, Shape
from nvs.measuring.places import Place, place_at
from nvs.models.base import Model, ModelWrapper, Rendering, Viewpoint
from nvs.project.views import View
from nvs.rendering.channels import CHANNELS, ChannelRenderer
from nvs.rendering.depth import surface_depth
from nvs.viewer.scene import ViserFrame, is_valid_camera

_FRAME_SECONDS = 1 / 20
_MIN_PIXELS = 64 * 36
_SMOOTHING = 0.3  # the latest frame's weight, so that one slow frame does not blur the next
_DEPTH_CAMERAS = 4  # cameras that set the scale of depth
_DIMMED = 0.3  # the brightness outside the crop box
_MARK_COLOR, _MARK_OPACITY = (1.0, 0.1, 0.1), 0.55
_MARK_GAIN = 10  # A pixel is marked fully if erasing changes its colour by a tenth.
MAX_WINDOW_SIDE = 2048
_SETTLE_SECONDS = 0.2  # without a change, after which the camera counts as at rest
_MAX_WAIT_SECONDS = 0.6  # seconds for one image at rest, during which the camera's next move goes unanswered
_QUALITY_MOVING, _QUALITY_AT_REST = 75, 95


class PixelBudget:
    """This estimates how many pixels can be rendered in the time of one frame, from the frames so far."""

    def __init__(self, overhead: float) -> None:
        """`overhead` is the seconds that even a tiny image takes. Where that is long, fewer pixels would not help."""
        self._overhead = overhead
        self._spare = max(_FRAME_SECONDS - overhead, overhead)
        self._pixels: float | None = None

    @property
    def pixels(self) -> float:
        return max(self._pixels or 0, _MIN_PIXELS)

    def record(self, pixels: int, seconds: float) -> None:
        affordable = pixels * self._spare / max(seconds - self._overhead, seconds / 10)
        # At the minimum, the first frames are sure to be too small, and the next can go straight to their estimate.
        known = self._pixels is not None and affordable < 2 * self._pixels
        self._pixels = self.pixels * (affordable / self.pixels) ** _SMOOTHING if known else affordable


class DisplayedModel(ModelWrapper):
    """This is the model at the chosen time and appearance, with only what is selected.

    The channel's renderer holds this wrapper, so it keeps working when training replaces the model.
    """

    def __init__(self, model: Model, cameras: Sequence[Camera]) -> None:
        super().__init__(model)
        self.version = 0  # counts the changes that call for a new image
        self.render_channel: ChannelRenderer | None = None
        self._viewpoints = [Viewpoint(camera) for camera in cameras[:: -(-len(cameras) // _DEPTH_CAMERAS)]]
        self._selection = EVERYTHING
        self._revealers: frozenset[object] = frozenset()
        self._marked: Shape | None = None
        # Restricting splats copies them, so the two models that one image needs are kept for the next.
        self._restricted = lru_cache(2)(lambda box, erased: self.model.restricted_to(Selection(box, erased)))
        self._time: float | None = None
        self._photo: int | None = None  # whose appearance is shown
        self._focus: float | None = None
        self._aperture: float | None = None
        self.pixel_budget = PixelBudget(0)

    def show(self, channel: str | None) -> None:
        self.render_channel = None if channel is None else CHANNELS[channel](self, self._viewpoints)
        self.version += 1
        if self.render_channel is not None:
            tiny = Viewpoint(self._viewpoints[0].camera.resized(16, 16))
            self.render_channel(tiny)  # the first image loads the kernels
            began = perf_counter()
            self.render_channel(tiny)
            self.pixel_budget = PixelBudget(perf_counter() - began)

    def set_model(self, model: Model) -> None:
        """Take the model as training has left it. The next image shows it, but none is called for."""
        self.model = model
        self._restricted.cache_clear()

    def select(self, selection: Selection) -> None:
        self._selection = selection
        self.version += 1

    def reveal_outside(self, who: object, revealed: bool) -> None:
        """While anyone asks for it, what lies outside the crop box is dimmed, and not left out."""
        self._revealers = self._revealers | {who} if revealed else self._revealers - {who}
        self.version += 1

    def mark(self, shape: Shape | None) -> None:
        """Tint what erasing this shape would remove."""
        self._marked = shape
        self.version += 1

    def set_time(self, time: float) -> None:
        self._time = time
        self.version += 1

    def set_focus(self, focus: float, aperture: float) -> None:
        self._focus, self._aperture = focus, aperture
        self.version += 1

    def set_appearance(self, photo: int | None) -> None:
        self._photo = photo
        self.version += 1

    def render(self, viewpoint: Viewpoint, *, geometry: bool = False) -> Rendering:
        viewpoint = replace(viewpoint, time=self._time, focus=self._focus, aperture=self._aperture)
        if self._photo is not None and self.model.appearances is not None:
            viewpoint = replace(viewpoint, appearance=self.model.appearances[self._photo])
        box = self._selection.box if self._revealers else None
        if geometry or (box is None and self._marked is None):
            return self.shown_model().render(viewpoint, geometry=geometry)
        rendering = self.shown_model().render(viewpoint, geometry=True)
        color, depth = rendering.color, surface_depth(rendering, faint=True)
        if self._marked is not None:  # A faint floater has no depth of its own, but the picture changes without it.
            change = (self.shown_model(self._marked).render(viewpoint).color - color).abs().amax(0)
            share = torch.maximum(_inside(viewpoint.camera, depth, self._marked), (_MARK_GAIN * change).clamp(max=1))
            color = torch.lerp(color, color.new_tensor(_MARK_COLOR)[:, None, None], _MARK_OPACITY * share)
        if box is not None:
            color = color * torch.where(_inside(viewpoint.camera, depth, box), 1.0, _DIMMED)
        return replace(rendering, color=color)

    def shown_model(self, *also_erased: Shape) -> Model:
        """Return the model with only what the visitors see of it."""
        selection = self._selection
        return self._restricted(None if self._revealers else selection.box, selection.erased + also_erased)

    def place_at(self, camera: Camera, pixel: np.ndarray, views: Sequence[View] = ()) -> Place | None:
        """The photos of the `views` correct its depth, unless the scene moves."""
        views = views if self.model.time_range is None else ()
        return place_at(self.shown_model(), Viewpoint(camera, self._time), pixel.tolist(), views)


def _inside(camera: Camera, depth: Tensor, shape: Shape) -> Tensor:
    """Return bool [H, W]: whether each pixel has a surface, at `depth` [H, W], that lies in the shape."""
    across = depth.new_tensor((np.arange(camera.width) + 0.5 - camera.cx) / camera.fx)
    up = depth.new_tensor((camera.cy - 0.5 - np.arange(camera.height)) / camera.fy)[:, None]
    axes = shape.axes if isinstance(shape, OrientedBox) else np.eye(3)
    turned, origin = axes.T @ camera.pose[:3, :3], (camera.position - shape.centre) @ axes
    local = torch.stack([depth * (x * across + y * up - z) + at for (x, y, z), at in zip(turned, origin, strict=True)])
    if isinstance(shape, OrientedBox):
        return (depth > 0) & (local.abs() <= depth.new_tensor(shape.size / 2)[:, None, None]).all(0)
    return (depth > 0) & (local.square().sum(0) <= shape.radius**2)


def window_camera(client: viser.ClientHandle, viser_frame: ViserFrame) -> Camera | None:
    """Return the camera of a visitor's window, or None if the window is hidden or its numbers make no camera."""
    seen = client.camera
    if min(seen.image_width, seen.image_height) < 1 or not is_valid_camera(seen):
        return None
    return viser_frame.keyframe_of(seen).camera(seen.image_width, seen.image_height).fitted(MAX_WINDOW_SIDE)


class ClientRenderer:
    """This renders for one browser window."""

    def __init__(self, client: viser.ClientHandle, viser_frame: ViserFrame, displayed: DisplayedModel) -> None:
        self._client, self._viser_frame, self._displayed = client, viser_frame, displayed
        self._requested: tuple[float, ...] = ()
        self._camera: Camera | None = None  # at the window's size; None if nothing is to be rendering
        self._moved_at = 0.0
        self._image = np.zeros((0, 0, 3), np.uint8)
        self._pixels_per_second = 0.0  # pixels a second, in the last drawing
        self._sharp_rows = 0

    def draw_preview(self) -> bool:
        """Send a coarse image if the camera or the displayed model has changed, and return whether it had."""
        seen, render_channel = self._client.camera, self._displayed.render_channel
        requested = (*seen.wxyz, *seen.position, seen.fov, seen.image_width, seen.image_height, self._displayed.version)
        if requested == self._requested or (camera := window_camera(self._client, self._viser_frame)) is None:
            return False
        self._requested, self._camera, self._sharp_rows = requested, None, 0
        if render_channel is None:
            self._client.scene.set_background_image(None)
            return True
        began, coarse = perf_counter(), _limit_pixels(camera, self._displayed.pixel_budget.pixels)
        self._send(self._draw(render_channel, coarse), _QUALITY_MOVING)
        self._camera, self._moved_at = camera, perf_counter()
        self._displayed.pixel_budget.record(coarse.width * coarse.height, self._moved_at - began)
        return True

    def refine(self) -> bool:
        """Take the next step towards the full image, if one is due. A slow model gets there band by band."""
        camera, render_channel = self._at_rest(), self._displayed.render_channel
        if camera is None or render_channel is None or self._sharp_rows == camera.height:
            return False
        self._camera = None  # until this has worked, so that a failure is not repeated for ever
        larger = _limit_pixels(camera, self._pixels_per_second * _MAX_WAIT_SECONDS)
        if not self._sharp_rows and (larger is camera or larger.height > 1.3 * len(self._image)):
            self._send(self._draw(render_channel, larger), _QUALITY_AT_REST)
            self._sharp_rows = camera.height if larger is camera else 0
        else:
            top = self._sharp_rows
            rows = min(math.ceil(self._pixels_per_second * _MAX_WAIT_SECONDS / 2 / camera.width), camera.height - top)
            image = cv2.resize(self._image, (camera.width, camera.height))
            image[top : top + rows] = self._draw(render_channel, replace(camera, height=rows, cy=camera.cy - top))
            self._send(image, _QUALITY_AT_REST)
            self._sharp_rows += rows
        self._camera = camera
        return True

    def refresh(self) -> bool:
        """Render a model in training again, as large as can be done at once."""
        camera, render_channel = self._at_rest(), self._displayed.render_channel
        if camera is None or render_channel is None:
            return False
        self._camera = None
        self._send(
            self._draw(render_channel, _limit_pixels(camera, self._pixels_per_second * _MAX_WAIT_SECONDS / 2)),
            _QUALITY_AT_REST,
        )
        self._camera = camera
        return True

    def _at_rest(self) -> Camera | None:
        return self._camera if perf_counter() - self._moved_at > _SETTLE_SECONDS else None

    def _draw(self, render_channel: ChannelRenderer, camera: Camera) -> np.ndarray:
        began = perf_counter()
        image = render_channel(Viewpoint(camera))
        self._pixels_per_second = camera.width * camera.height / (perf_counter() - began)
        return image

    def _send(self, image: np.ndarray, quality: int) -> None:
        self._image = image
        self._client.scene.set_background_image(image, "jpeg", jpeg_quality=quality)
        self._client.flush()


def _limit_pixels(camera: Camera, pixels: float) -> Camera:
    """Scale the camera down to that many pixels. One that has no more is returned itself."""
    share = pixels / (camera.width * camera.height)
    return camera if share >= 1 else camera.scaled(math.sqrt(share))
