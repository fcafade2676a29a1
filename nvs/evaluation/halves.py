"""Scoring a model that must be told a photo's light: it sees the left half, and is measured on the right."""

import numpy as np
import torch
from torch import Tensor

from nvs.models.base import Model
from nvs.models.exposure import exposure_gains
from nvs.project.corrections import Exposure
from nvs.project.views import View
from nvs.rendering.pictures import viewpoint_of


def counted_pixels(view: View, half: str | None = None) -> np.ndarray:
    """bool [H, W]: those that the view's mask keeps; with `half`, only in the "left" or the "right" one."""
    width, mask = view.camera.width, view.read_mask()
    mask = np.ones((view.camera.height, width), bool) if mask is None else mask
    return mask if half is None else mask & ((np.arange(width) < width // 2) == (half == "left"))


def appearance_by_left_half(model: Model, view: View, look: Exposure | None) -> Tensor:
    device, picture, counted = model.appearances.device, view.read_picture(), counted_pixels(view, "left")
    counted &= (picture[..., 3:] == 255).all(-1)
    photo = torch.from_numpy(picture[..., :3]).to(device).permute(2, 0, 1) / 255
    photo = photo if look is None else photo / exposure_gains(look, view.camera, device)
    return model.fit_appearance(viewpoint_of(view), photo, torch.from_numpy(counted).to(device))
