"""Scoring a model's pictures against the photos."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.evaluation.fitting import fit_camera, fit_exposure
from nvs.evaluation.halves import counted_pixels
from nvs.evaluation.lpips import Lpips
from nvs.evaluation.metrics import on_white, psnr, ssim
from nvs.models.base import Model
from nvs.project.views import View
from nvs.rendering.pictures import colour_picture, viewpoint_of


@dataclass(frozen=True)
class ViewScore:
    name: str
    psnr: float
    ssim: float
    lpips: float | None = None


ModelFor = Callable[[View], Model]  # the model as each view's camera shows it; see nvs.models.exposure


def read_pair(model: Model, view: View, half: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The photo and the model's 8-bit picture, as float64 [H, W, 3] on white, and the pixels [H, W] that count."""
    return (
        on_white(view.read_picture()),
        on_white(colour_picture(model, viewpoint_of(view))),
        counted_pixels(view, half),
    )


def score_views(
    model_for: ModelFor, views: Sequence[View], lpips: Lpips | None = None, half: str | None = None
) -> list[ViewScore]:
    scores = []
    for view in progress.track("Scoring views", views):
        photo, picture, mask = read_pair(model_for(view), view, half)
        if mask.any():
            pair = picture, photo, mask
            scores.append(ViewScore(view.name, psnr(*pair), ssim(*pair), lpips(*pair) if lpips else None))
        else:
            progress.note(f"{view.name} is not scored: its mask is all black.")
    if not scores:
        raise NvsError("Every view to be scored has an all-black mask. Masks must be white where the photo counts.")
    return scores


def score_fitted_views(
    model_for: ModelFor, views: Sequence[View], plain: Sequence[ViewScore], has_alpha: bool, half: str | None
) -> list[ViewScore]:
    """The scores `plain` again, with each view's pose and exposure fitted to its photo where that does better."""
    by_name, scores = {view.name: view for view in views}, []
    for score in progress.track("Fitting views", plain):
        view = by_name[score.name]
        model, viewpoint = model_for(view), viewpoint_of(view)
        photo, mask = on_white(view.read_picture()), counted_pixels(view, half)
        rendering = model.render(replace(viewpoint, camera=fit_camera(model, viewpoint, photo, mask)))
        color = rendering.color.nan_to_num(0).permute(1, 2, 0).cpu().numpy()
        behind = (1 - rendering.alpha.cpu().numpy()[..., None]) * has_alpha
        picture = np.rint(255 * fit_exposure(color, behind, photo, mask).clip(0, 1)) / 255
        fitted = ViewScore(view.name, psnr(picture, photo, mask), ssim(picture, photo, mask))
        scores.append(fitted if fitted.psnr > score.psnr else replace(score, lpips=None))
    return scores
