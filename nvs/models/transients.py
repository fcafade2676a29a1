"""Transients are things that move, such as people and shadows. This finds them in the residuals of a rough model.

As in RobustNeRF (Sabour et al. 2023), they are patches of outliers. But a highlight, or a part that the model has not
yet learnt, is one too, and masking it would keep it from being learnt. So a patch counts only if the neighbouring
photos show the same part of the scene, and most of them do not differ from the model in the same way.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from scipy.spatial import KDTree

from nvs.geometry.camera import Camera
from nvs.geometry.view_selection import pose_embedding
from nvs.models.plane_sweep import project_to_pixels

SIDE = 96  # Each photo is stretched to a square of so many cells, and the lengths below are in cells.
_BLUR = 1.0  # It hides the detail that the model still lacks.
_BLACK = 0.1  # This is added to colors before their logarithm, since dark pixels are noisy.
_MIN_MEDIAN = 0.035  # Errors are measured in medians of their photo, or in this if it is more.
_RIM = 2.0  # A patch reaches as far as the error is above this.
# A patch needs a square in which all errors exceed the first number, with the second as its side. So many of the
# nearest photos can each veto it, since the model can learn what changes smoothly with the view, as on a turntable.
_SURE_CORE, _LIKELY_CORE = (4.0, 7, 2), (3.0, 3, 0)
_MAX_REFLECTION = 10.0  # A larger error is not taken for one.
_REACH, _GAP, _MARGIN = 8, 5, 3
_NEIGHBOURS, _MIN_AGREEING = 10, 2
_HIDDEN = 0.8  # A neighbour does not show a point if its own surface is nearer than this share of the way.
# Sure patches cover up to 1% of a still capture, and 6% or more of one with shadows on a sixth of each photo.
_MIN_CAPTURE_SHARE, _MIN_PHOTO_SHARE = 0.025, 0.11
# Detail is what a blur of the first size removes, and is correlated in windows of the second.
_LIGHT_BLUR, _WINDOW_BLUR, _MIN_CORRELATION = 1.2, 2.5, 0.5
_FRINGE, _MIN_SHADOW, _PENUMBRA = 7, 4, 13  # the sides of squares
_MIN_SHADOW_SHARE = 0.005  # of a photo; less is not worth the time that a step takes to brighten it


@dataclass(frozen=True, eq=False)
class Residual:
    """This holds one photo beside the model's picture of it, in cells."""

    camera: Camera
    photo: np.ndarray  # uint8 [SIDE, SIDE, 3], as is the next, which has the photo's exposure
    rendered: np.ndarray
    ratios: np.ndarray  # [SIDE, SIDE, 3]: the log of the photo over the picture, in medians of its length
    errors: np.ndarray  # [SIDE, SIDE]: that length
    inv_depth: np.ndarray  # [SIDE, SIDE]: the model's, or NaN where it is empty or the photo does not count

    @classmethod
    def between(
        cls, camera: Camera, photo: np.ndarray, rendered: np.ndarray, inv_depth: np.ndarray, counted: np.ndarray
    ) -> "Residual":
        """The colors are float32 [H, W, 3], and the rest [H, W]. A difference of exposure is no error."""
        size = SIDE, SIDE
        if not counted.all():
            photo = np.where(counted[..., None], photo, rendered)
        photo, rendered = cv2.resize(photo, size), cv2.resize(rendered, size)
        inv_depth = cv2.resize(np.where(counted, inv_depth, np.nan), size, interpolation=cv2.INTER_NEAREST_EXACT)
        ratios = cv2.log((_blurred(photo, _BLUR) + _BLACK) / (_blurred(rendered, _BLUR) + _BLACK))
        sample = np.flatnonzero(inv_depth > 0)[::7]
        exposure = np.median(ratios.reshape(-1, 3)[sample], 0) if len(sample) else np.zeros(3, np.float32)
        ratios, rendered = ratios - exposure, (rendered + _BLACK) * np.exp(exposure) - _BLACK
        errors = np.sqrt(ratios**2 @ np.ones(3, np.float32))
        unit = max(float(np.median(errors.take(sample))) if len(sample) else 0, _MIN_MEDIAN)
        photo, rendered = (cv2.convertScaleAbs(each.clip(0), alpha=255) for each in (photo, rendered))
        inv_depth[inv_depth <= 0] = np.nan
        return cls(camera.resized(*size), photo, rendered, ratios / unit, errors / unit, inv_depth)


def find_transients(residuals: Sequence[Residual]) -> tuple[dict[int, np.ndarray], bool]:
    """Return bool [SIDE, SIDE] for each photo that shows transients, and whether they are common in the capture.

    Faint and small patches count only if sure ones are common, so that the photos of a still scene are left whole.
    """
    inv_depths = np.array([each.inv_depth[::8, ::8] for each in residuals])
    if len(residuals) <= _MIN_AGREEING or np.isnan(inv_depths).all():
        return {}, False
    embedded = pose_embedding(np.array([each.camera.pose for each in residuals]), 1 / float(np.nanmedian(inv_depths)))
    nearest = KDTree(embedded).query(embedded, min(_NEIGHBOURS + 1, len(residuals)))[1]

    def patches(view: int, threshold: float, side: int, vetoes: int) -> np.ndarray:
        own = residuals[view]
        cores = _morph(own.errors > threshold, cv2.MORPH_OPEN, side)
        if not cores.any():
            return cores
        others = [residuals[other] for other in nearest[view] if other != view]
        rims = (own.errors > _RIM) & _morph(cores, cv2.MORPH_DILATE, 2 * _REACH + 1)
        judged = cores if vetoes else rims  # The shares above are of sure patches with their whole rims.
        judged[judged] = _others_agree(own, judged, others, vetoes)
        return _grown(_morph(cores & rims, cv2.MORPH_OPEN, side), rims)

    sure = [patches(view, *_SURE_CORE) for view in range(len(residuals))]
    if np.mean(sure) < _MIN_CAPTURE_SHARE:
        return {view: cells for view, cells in enumerate(sure) if cells.mean() > _MIN_PHOTO_SHARE}, False
    likely = (patches(view, *_LIKELY_CORE) for view in range(len(residuals)))
    return {view: cells for view, cells in enumerate(likely) if cells.any()}, True


def split_transients(residual: Residual, transient: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `transient` cells [SIDE, SIDE] that hide the scene, and the cells in or near a shadow.

    Under a shadow or a highlight, the photo's detail still correlates with the model's.
    """
    theirs, ours = (cv2.log(each + np.float32(255 * _BLACK)) for each in (residual.photo, residual.rendered))
    theirs, ours = (each - _blurred(each, _LIGHT_BLUR) for each in (theirs, ours))
    covariance, *variances = (
        _blurred(product @ np.ones(3, np.float32), _WINDOW_BLUR) for product in (theirs * ours, theirs**2, ours**2)
    )
    hiding = transient & (covariance <= _MIN_CORRELATION * np.sqrt(variances[0] * variances[1]))
    hiding |= _morph(hiding, cv2.MORPH_DILATE, _FRINGE) & (residual.errors > _RIM)
    darker = residual.ratios @ np.full(3, 3**-0.5, np.float32) < -_RIM
    shadows = _morph(transient & darker & ~hiding, cv2.MORPH_OPEN, _MIN_SHADOW)
    return hiding, _morph(shadows & (shadows.mean() > _MIN_SHADOW_SHARE), cv2.MORPH_DILATE, _PENUMBRA)


def _others_agree(own: Residual, cells: np.ndarray, others: list[Residual], vetoes: int) -> np.ndarray:
    """Tell for each of the true `cells` whether most of the `others` that show its point do not share its error.

    The `others` come nearest first. A reflection shows in the nearest photos alone, and would never be learnt once it
    was masked. So where the photo is a little brighter than the model, the n-th has only 1 / n of a vote.
    """
    rays = own.camera.directions(np.argwhere(cells)[:, ::-1] + 0.5)
    points = (own.camera.position + rays / own.inv_depth[cells, None]).T
    errors = own.errors[cells]
    directions = own.ratios[cells] / errors[:, None]
    shown, sharing = np.zeros((2, len(others), len(rays)), bool)
    for index, other in enumerate(others):
        pixels, inside, inv_depth = project_to_pixels(other.camera, points)
        shown[index] = inside & (_HIDDEN * other.inv_depth.take(pixels) < inv_depth)
        sharing[index] = np.einsum("nc,nc->n", other.ratios.reshape(-1, 3).take(pixels, 0), directions) > _RIM
        if not vetoes:  # A photo that differs still more, and in another way, has a transient of its own there.
            shown[index] &= sharing[index] | (other.errors.take(pixels) <= errors.clip(_SURE_CORE[0]))
    ranks, may_be_reflection = shown.cumsum(0).clip(1), (errors < _MAX_REFLECTION) & (directions.sum(1) > 0)
    votes = shown * np.where(sharing, -1, 1) / np.where(may_be_reflection, ranks, 1)
    agreeing, vetoed = (shown & ~sharing).sum(0), (shown & sharing & (ranks <= vetoes)).any(0)
    return (agreeing >= _MIN_AGREEING) & (votes.sum(0) > 0) & ~vetoed


def _grown(cores: np.ndarray, rims: np.ndarray) -> np.ndarray:
    """Grow the `cores` into the `rims`, as in hysteresis thresholding, and then fill gaps and add a margin."""
    for _ in range(_REACH):
        cores = _morph(cores, cv2.MORPH_DILATE, 3) & rims
    return _morph(_morph(cores, cv2.MORPH_CLOSE, _GAP), cv2.MORPH_DILATE, _MARGIN)


def _morph(cells: np.ndarray, operation: int, size: int) -> np.ndarray:
    return cv2.morphologyEx(cells.view(np.uint8), operation, np.ones((size, size), np.uint8)).view(bool)


def _blurred(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)
