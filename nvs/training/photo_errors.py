"""Finding the photos that the model cannot fit, as outliers in PSNR during the second half of training.

The steps compute each photo's error anyway. It is summed on the device and read once, so no step waits for a GPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nvs.distributed import Communicator
from nvs.evaluation.metrics import on_white, psnr
from nvs.evaluation.protocol import counted_pixels
from nvs.kernels.device_values import upload
from nvs.models.method import Batch, StepLoss
from nvs.project.views import View

_START_FRACTION = 0.5  # before that, the model is too coarse to tell photos apart
_RECENCY = 6.0  # a step's weight is exp(this x its fraction of the budget)
_MAX_PENDING = 64  # steps
_MIN_PHOTOS = 5
_MAX_PSNR = 25.0  # dB; no photo that reaches this is named
_SHARE_OF_MEDIAN = 0.7  # a sound but difficult view falls up to about a quarter short of the median PSNR
_WIDE_GAP, _NARROW_GAP = 6.0, 4.0  # dB below the lower quartile
_TUKEY_FENCE = 3.0  # interquartile ranges below the lower quartile
_MIN_GAIN = 9.0  # dB above the photo's mean colour: the model leaves an eighth of its variance unexplained


@dataclass(frozen=True)
class PoorFit:
    name: str  # of the view
    psnr: float  # dB
    median_psnr: float  # of all training photos


class PhotoErrors:
    def __init__(self, views: Sequence[View], device: torch.device) -> None:
        self.views = views
        self._sums = torch.zeros(2, len(views), device=device)
        # Steps on one photo are added in bulk, since each operation costs a GPU's host as much as a kernel does.
        self._pending: list[tuple[int, float, Tensor]] = []  # their views, weights and squared errors

    @property
    def sums(self) -> Tensor:
        """These are [2, views]: the weighted squared errors, and the weights."""
        self._add_pending()
        return self._sums

    def add(self, batch: Batch, losses: Sequence[StepLoss]) -> None:
        """`losses` are those of this rank's steps. Errors that are negative or not finite do not count."""
        if batch.first.fraction < _START_FRACTION:
            return
        weight = math.exp(_RECENCY * batch.first.fraction)
        for step, loss in zip(batch.local_steps, losses, strict=True):
            if loss.rays is None:
                self._pending.append((step.view, weight, loss.squared_error))
            else:
                views, errors = loss.rays[0], loss.rays[1].nan_to_num(0, 0)
                self._sums[0].index_add_(0, views, errors, alpha=weight)
                self._sums[1].index_add_(0, views, errors.sign(), alpha=weight)  # An ignored pixel's error is zero.
        if len(self._pending) >= _MAX_PENDING:
            self._add_pending()

    def _add_pending(self) -> None:
        if self._pending:
            (views, weights, each), self._pending = zip(*self._pending, strict=True), []
            errors, device = torch.stack(each).nan_to_num_(0, 0).relu_(), self._sums.device
            terms = torch.stack([errors, errors.sign()]).mul_(upload(weights, device))
            self._sums.index_add_(1, upload(views, device).long(), terms)

    def poor_fits(self, comm: Communicator) -> list[PoorFit]:
        """Return them with the worst first. All ranks must call this."""
        errors, weights = np.reshape(comm.sum_scalars(*self.sums.flatten().tolist()), (2, -1))
        seen = np.flatnonzero(weights > 0)
        psnrs = -10 * np.log10((errors[seen] / weights[seen]).clip(1e-10))
        views = [self.views[index] for index in seen.tolist()]
        found = find_outliers(psnrs, lambda index: _flat_psnr(views[index]))
        return [PoorFit(views[index].name, float(psnrs[index]), float(np.median(psnrs))) for index in found]


def find_outliers(psnrs: np.ndarray, flat_psnr: Callable[[int], float]) -> list[int]:
    """Return the indices of the low outliers among `psnrs` [photos], the worst first.

    A misplaced camera usually stays near 10 to 13 dB, far below the rest. In a scene of little contrast its error is
    smaller, so a lesser outlier counts too if it barely beats `flat_psnr`, the score of that photo's mean colour.
    """
    if len(psnrs) < _MIN_PHOTOS:
        return []
    lower, median, upper = np.percentile(psnrs, [25, 50, 75])
    far_below = min(_SHARE_OF_MEDIAN * median, lower - max(_WIDE_GAP, upper - lower))
    outlying = lower - max(_NARROW_GAP, _TUKEY_FENCE * (upper - lower))
    return [
        index
        for index in np.argsort(psnrs).tolist()
        if (score := psnrs[index]) < _MAX_PSNR
        and (score < far_below or (score < outlying and score < flat_psnr(index) + _MIN_GAIN))
    ]


def _flat_psnr(view: View) -> float:
    photo, counted = on_white(view.read_picture()), counted_pixels(view)
    return psnr(photo, np.full_like(photo, photo[counted].mean(0)), counted)
