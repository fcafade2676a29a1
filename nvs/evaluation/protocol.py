"""This module is the evaluation protocol: which pixels are scored, and what may be fitted to a photo beforehand.

Plain scores fit nothing, unless the run models changing light. Then a photo's appearance is fitted to its left half,
and scored on the right, as in NeRF-W (Martin-Brualla et al. 2021). Fitted scores, which are reported apart, first
optimise each view's pose and exposure at test time, as BARF does for poses (Lin et al. 2021).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import cv2
import numpy as np
import torch
from torch import Tensor

from nvs import progress
from nvs.errors import NvsError
from nvs.evaluation.fid import Fid
from nvs.evaluation.lpips import Lpips
from nvs.evaluation.metrics import on_white, psnr, scores_on_device, ssim
from nvs.geometry.camera import Camera
from nvs.geometry.se3 import apply_twists, pixel_jacobian
from nvs.models.base import Model, Viewpoint, WithAppearance, WithMotion
from nvs.models.exposure import undo_exposure, with_exposure
from nvs.models.exposure_fit import PhotoSample, fit_exposure_to
from nvs.pipelining import map_ahead
from nvs.project.corrections import Exposure
from nvs.project.runs import Run
from nvs.project.views import View
from nvs.rendering.channels import color_image, to_bytes, viewpoint_of
from nvs.rendering.depth import surface_depth

ModelFor = Callable[[View], Model]  # It returns the model with a view's own exposure and appearance.

_READERS = 2  # threads that decode the next photos
_LONG_SIDE = 320  # pixels, for fitting a pose; thousands of samples place it to a small part of one
_MAX_SAMPLES = 12_000
_BLURS = (4.0, 2.0, 0.8)  # pixels, coarse to fine
_ITERATIONS = 4
_ROBUST_SCALE = 0.05  # of the Charbonnier weights; larger colour errors count less and less
_DAMPING = 1e-4


@dataclass(frozen=True)
class ViewScore:
    name: str
    psnr: float
    ssim: float
    lpips: float | None = None
    foreground_psnr: float | None = None  # over the object alone, if the photo has alpha


def as_photographed(run: Run, model: Model) -> ModelFor:
    """Return a function from a view to the model with the run's exposure, appearance and motion for it.

    If the run models changing light, a held-out view's appearance is fitted to the left half of its photo.
    """
    corrections, found = run.corrections, {}
    if model.appearances is not None:
        found = dict(zip((view.name for view in run.training_views), model.appearances, strict=True))

    @cache
    def exposure_of(view: View) -> Exposure | None:
        exposure = corrections.exposure(view)
        if exposure is None or not corrections.fits_light or view.name not in run.config.held_out:
            return exposure
        others = [each for each in map(corrections.exposure, run.training_views) if each is not None]
        return fit_exposure_to(PhotoSample(model, view, run.project.has_alpha, left_half=True), exposure, others)

    def model_for(view: View) -> Model:
        exposure, shown = exposure_of(view), model
        if model.appearances is not None:
            if view.name not in found:
                found[view.name] = fit_appearance_to_left_half(model, view, exposure)
            shown = WithAppearance(model, found[view.name])
        if view.name in corrections.motions:
            shown = WithMotion(shown, corrections.motions[view.name])
        return with_exposure(shown, exposure, run.project.has_alpha)

    return model_for


def render_pair(model: Model, view: View, half: str | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the photo and the 8-bit render, as float64 [H, W, 3] on white, and the pixels [H, W] that count."""
    photo, image = view.read_picture(), color_image(model, viewpoint_of(view))
    return on_white(photo), on_white(image), counted_pixels(view, half)


def score_views(
    model_for: ModelFor,
    views: Sequence[View],
    lpips: Lpips | None = None,
    half: str | None = None,
    fid: Fid | None = None,
) -> list[ViewScore]:
    """Score each view, and add it to `fid`."""
    scores = []
    photos = map_ahead(lambda view: (view.read_picture(), counted_pixels(view, half)), views, _READERS)
    for view, (photo, mask) in zip(progress.track("Scoring views", views), photos, strict=True):
        image = to_bytes(model_for(view).render(viewpoint_of(view)).color)
        if mask.any():
            scores.append(
                ViewScore(view.name, *_score(image, photo, mask, lpips), _foreground_psnr(image, photo, mask))
            )
            if fid is not None:
                fid.add(on_white(image.cpu().numpy()), on_white(photo), mask)
        else:
            progress.note(f"{view.name} is not scored: its mask is all black.")
    if not scores:
        raise NvsError("Every view to be scored has an all-black mask. Masks must be white where the photo counts.")
    return scores


def _score(
    image: Tensor, photo: np.ndarray, mask: np.ndarray, lpips: Lpips | None
) -> tuple[float, float, float | None]:
    """Return PSNR, SSIM and LPIPS of a uint8 render [H, W, 3], computed on the device that it is on."""
    if image.device.type == "cpu":
        pair = on_white(image.numpy()), on_white(photo), mask
        return psnr(*pair), ssim(*pair), lpips(*pair) if lpips else None
    ours, theirs = on_white(image.double()), on_white(torch.from_numpy(photo).to(image.device).double())
    perceptual = lpips(ours.cpu().numpy(), theirs.cpu().numpy(), mask) if lpips else None
    return *scores_on_device(ours, theirs, mask), perceptual


def _foreground_psnr(image: Tensor, photo: np.ndarray, mask: np.ndarray) -> float | None:
    """Return CO3D's PSNR (Reizenstein et al. 2021) over the pixels whose alpha in the photo exceeds a half, if any."""
    if photo.shape[2] == 3 or not (foreground := mask & (photo[..., 3] > 127)).any():
        return None
    ours, theirs = (on_white(each[foreground][None]) for each in (image.cpu().numpy(), photo))
    return psnr(ours, theirs, np.ones(ours.shape[:2], bool))


def score_fitted_views(
    model_for: ModelFor, views: Sequence[View], plain: Sequence[ViewScore], has_alpha: bool, half: str | None
) -> list[ViewScore]:
    """Repeat the `plain` scores, with each view's pose and exposure fitted to its photo where that does better."""
    by_name, scores = {view.name: view for view in views}, []
    for score in progress.track("Fitting views", plain):
        view = by_name[score.name]
        model, viewpoint = model_for(view), viewpoint_of(view)
        photo, mask = on_white(view.read_picture()), counted_pixels(view, half)
        rendering = model.render(replace(viewpoint, camera=fit_camera(model, viewpoint, photo, mask)))
        color = rendering.color.nan_to_num(0).permute(1, 2, 0).cpu().numpy()
        background = (1 - rendering.alpha.cpu().numpy()[..., None]) * has_alpha
        image = np.rint(255 * fit_exposure(color, background, photo, mask).clip(0, 1)) / 255
        fitted = ViewScore(view.name, psnr(image, photo, mask), ssim(image, photo, mask))
        scores.append(fitted if fitted.psnr > score.psnr else ViewScore(score.name, score.psnr, score.ssim))
    return scores


def counted_pixels(view: View, half: str | None = None) -> np.ndarray:
    """Return the pixels, bool [H, W], that the view's mask keeps; with `half`, only in the "left" or "right" one."""
    width, mask = view.camera.width, view.read_mask()
    mask = np.ones((view.camera.height, width), bool) if mask is None else mask
    return mask if half is None else mask & ((np.arange(width) < width // 2) == (half == "left"))


def fit_appearance_to_left_half(model: Model, view: View, exposure: Exposure | None) -> Tensor:
    device, image, counted = model.device, view.read_picture(), counted_pixels(view, "left")
    counted &= (image[..., 3:] == 255).all(-1)
    photo = torch.from_numpy(image[..., :3]).to(device).permute(2, 0, 1) / 255
    photo = photo if exposure is None else undo_exposure(photo, view.camera, exposure)
    return model.fit_appearance(viewpoint_of(view), photo, torch.from_numpy(counted).to(device))


def fit_camera(model: Model, viewpoint: Viewpoint, photo: np.ndarray, mask: np.ndarray) -> Camera:
    """Refine the camera by direct photometric alignment to `photo` [H, W, 3], where `mask` [H, W] is true.

    The model is rendered once, at a small size, and its pixels are unprojected by their depth. Gauss-Newton then moves
    the camera until the photo shows their colours where they project, up to a gain for each channel.
    """
    given = viewpoint.camera
    camera = given.fitted(_LONG_SIDE)
    rendering = model.render(replace(viewpoint, camera=camera), geometry=True)
    image = rendering.color.nan_to_num(0).clamp(0, 1).permute(1, 2, 0).contiguous().cpu().numpy()
    depth = surface_depth(rendering, faint=True).cpu().numpy()
    depth = np.where(depth > 0, depth, cv2.dilate(depth, np.ones((5, 5), np.uint8)))  # an outline has two sides
    chosen = np.flatnonzero(depth > 0)
    if not len(chosen):
        return given
    chosen = np.random.default_rng(0).permutation(chosen)[:_MAX_SAMPLES]
    pixels, depths = camera.pixel_centres().reshape(-1, 2)[chosen], depth.ravel()[chosen]
    points = camera.position + depths[:, None] * camera.directions(pixels)
    motion = pixel_jacobian(camera, pixels, depths)
    full_target = np.dstack([photo, mask]).astype(np.float32)
    target = cv2.resize(full_target, (camera.width, camera.height), interpolation=cv2.INTER_AREA)

    for blur in _BLURS:
        rendered, observed = (cv2.GaussianBlur(values, (0, 0), blur) for values in (image, target))
        colors = rendered.reshape(-1, 3)[chosen]
        gradients = np.stack([cv2.Sobel(rendered, -1, dx, 1 - dx, ksize=1, scale=0.5) for dx in (1, 0)], -1)
        # The Jacobian [samples, 3, 9] is of the photo's colours by the twist, and of the model's by the log gains.
        by_twist = gradients.reshape(-1, 3, 2)[chosen] @ motion
        jacobian = np.dstack([by_twist, colors[..., None] * np.eye(3)]).reshape(-1, 9)
        gains = np.ones(3)
        for _ in range(_ITERATIONS):
            projected = (camera.project(points)[0] - 0.5).astype(np.float32)
            found = cv2.remap(observed, projected[None], None, cv2.INTER_LINEAR)[0]  # The mask is 0 outside the photo.
            errors = (colors - found[:, :3] / gains).ravel()
            weighted = jacobian.T * ((found[:, 3] > 0.99).repeat(3) / np.hypot(errors, _ROBUST_SCALE))
            normal = weighted @ jacobian
            step = np.linalg.solve(normal + np.diag(_DAMPING * normal.diagonal() + 1e-12), weighted @ errors)
            camera, gains = camera.at(apply_twists(camera.pose, step[:6])), gains * np.exp(-step[6:].clip(-1, 1))
    return given.at(camera.pose)


def fit_exposure(color: np.ndarray, background: np.ndarray, photo: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return `color` [H, W, 3] with the least-squares gain for each channel that matches it to `photo`.

    `background` [H, W, 1] is the part of it that the gains leave unchanged.
    """
    scene = color - background
    counted = scene * (mask[..., None] & (photo < 1))  # a clipped highlight says little about the gain
    power = np.einsum("yxc,yxc->c", counted, scene) + 1e-9
    return background + scene * (np.einsum("yxc,yxc->c", counted, photo - background) + 1e-9) / power
