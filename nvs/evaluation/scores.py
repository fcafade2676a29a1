"""Scoring a model's pictures against the photos."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.evaluation.metrics import on_white, psnr, ssim
from nvs.models.interface import Model
from nvs.project.views import View
from nvs.rendering.pictures import colour_picture, viewpoint_of


@dataclass(frozen=True)
class ViewScore:
    name: str
    psnr: float
    ssim: float


def read_pair(model: Model, view: View) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The photo and the model's 8-bit picture, as float64 [H, W, 3] on white, and the pixels [H, W] that count."""
    photo, mask = on_white(view.read_picture()), view.read_mask()
    picture = on_white(colour_picture(model, viewpoint_of(view)))
    return photo, picture, np.ones(photo.shape[:2], bool) if mask is None else mask


def score_views(model: Model, views: Sequence[View]) -> list[ViewScore]:
    scores = []
    for view in progress.track("Scoring views", views):
        photo, picture, mask = read_pair(model, view)
        if mask.any():
            scores.append(ViewScore(view.name, psnr(picture, photo, mask), ssim(picture, photo, mask)))
        else:
            progress.note(f"{view.name} is not scored: its mask is all black.")
    if not scores:
        raise NvsError("Every view to be scored has an all-black mask. Masks must be white where the photo counts.")
    return scores
