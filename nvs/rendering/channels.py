"""This module renders a model's colour, depth, normal or alpha channel as an 8-bit image: uint8 [H, W, 3]."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.models.base import Model, Viewpoint
from nvs.project.views import View
from nvs.rendering.depth import depth_percentile, render_coarse_depth

ChannelRenderer = Callable[[Viewpoint], np.ndarray]


def viewpoint_of(view: View) -> Viewpoint:
    return Viewpoint(view.camera, view.time)


def to_bytes(image: Tensor) -> Tensor:
    """Convert an image [C, H, W], where 1 is white, to uint8 [H, W, C]."""
    if image.device.type == "cpu":  # OpenCV scales and rounds in one pass. `fmax` takes NaN to 0.
        planes = [cv2.convertScaleAbs(np.minimum(np.fmax(plane, 0), 1), alpha=255) for plane in image.numpy()]
        return torch.from_numpy(cv2.merge(planes).reshape(*image.shape[1:], -1))
    return torch.stack(image.nan_to_num(0).clamp_(0, 1).mul_(255).round_().to(torch.uint8).unbind(), -1)


def color_image(model: Model, viewpoint: Viewpoint) -> np.ndarray:
    return to_bytes(model.render(viewpoint).color).cpu().numpy()


def _alpha_image(model: Model, viewpoint: Viewpoint) -> np.ndarray:
    return to_bytes(model.render(viewpoint).alpha.expand(3, -1, -1)).cpu().numpy()


def _normal_image(model: Model, viewpoint: Viewpoint) -> np.ndarray:
    rendering = model.render(viewpoint, geometry=True)
    assert rendering.geometry is not None
    normal = rendering.geometry.normal  # It is 0 on the sky, which is opaque.
    return to_bytes((normal + 1) / 2 * (2 * rendering.alpha * normal.any(0)).clamp(max=1)).cpu().numpy()


def _depth_renderer(model: Model, viewpoints: Sequence[Viewpoint]) -> ChannelRenderer:
    """One scale serves all the viewpoints, so that a video does not flicker."""
    depth_maps = render_coarse_depth(model, viewpoints)
    near = depth_percentile(depth_maps, 1) or 1.0
    far = max(depth_percentile(depth_maps, 99) or 0.0, 1.01 * near)

    def render(viewpoint: Viewpoint) -> np.ndarray:
        geometry = model.render(viewpoint, geometry=True).geometry
        assert geometry is not None
        # The colour map is linear in inverse depth, so that a far background does not take all of its range.
        inv_depth = (1 / geometry.depth - 1 / far) / (1 / near - 1 / far)
        levels = to_bytes(inv_depth[None]).cpu().numpy()
        image = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
        return image * (geometry.depth > 0).cpu().numpy()[..., None]

    return render


# Each entry makes a renderer from a model and all the viewpoints that it will be given.
CHANNELS: dict[str, Callable[[Model, Sequence[Viewpoint]], ChannelRenderer]] = {
    "rgb": lambda model, _: partial(color_image, model),
    "depth": _depth_renderer,
    "normal": lambda model, _: partial(_normal_image, model),
    "alpha": lambda model, _: partial(_alpha_image, model),
}
