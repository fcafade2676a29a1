"""What a model shows from a viewpoint, as 8-bit pictures: uint8 [height, width, 3]."""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs.models.base import Model, Viewpoint
from nvs.project.views import View
from nvs.rendering.survey import depth_percentile, survey

Painter = Callable[[Viewpoint], np.ndarray]


def viewpoint_of(view: View) -> Viewpoint:
    return Viewpoint(view.camera, view.time)


def to_bytes(planes: Tensor) -> Tensor:
    """[C, H, W], where 1 is white, to uint8 [H, W, C]."""
    return torch.stack(planes.nan_to_num(0).clamp_(0, 1).mul_(255).round_().to(torch.uint8).unbind(), -1)


def colour_picture(model: Model, viewpoint: Viewpoint) -> np.ndarray:
    return to_bytes(model.render(viewpoint).color).cpu().numpy()


def _alpha_picture(model: Model, viewpoint: Viewpoint) -> np.ndarray:
    return to_bytes(model.render(viewpoint).alpha.expand(3, -1, -1)).cpu().numpy()


def _normal_picture(model: Model, viewpoint: Viewpoint) -> np.ndarray:
    rendering = model.render(viewpoint, geometry=True)
    assert rendering.geometry is not None
    return to_bytes((rendering.geometry.normal + 1) / 2 * (2 * rendering.alpha).clamp(max=1)).cpu().numpy()


def _depth_painter(model: Model, viewpoints: Sequence[Viewpoint]) -> Painter:
    """One scale serves all the viewpoints, so that a video does not flicker."""
    glances = survey(model, viewpoints)
    near = depth_percentile(glances, 1) or 1.0
    far = max(depth_percentile(glances, 99) or 0.0, 1.01 * near)

    def paint(viewpoint: Viewpoint) -> np.ndarray:
        geometry = model.render(viewpoint, geometry=True).geometry
        assert geometry is not None
        # Inverse depth, so that a far background does not take all the colours.
        nearness = (1 / geometry.depth - 1 / far) / (1 / near - 1 / far)
        levels = to_bytes(nearness[None]).cpu().numpy()
        picture = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)
        return picture * (geometry.depth > 0).cpu().numpy()[..., None]

    return paint


# Each makes a painter from a model and all the viewpoints that will be asked for.
CHANNELS: dict[str, Callable[[Model, Sequence[Viewpoint]], Painter]] = {
    "rgb": lambda model, _: partial(colour_picture, model),
    "depth": _depth_painter,
    "normal": lambda model, _: partial(_normal_picture, model),
    "alpha": lambda model, _: partial(_alpha_picture, model),
}
