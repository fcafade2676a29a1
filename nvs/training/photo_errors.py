"""Each photo's colour error late in training, which shows the photos that the model cannot fit.

The steps compute these errors anyway. They are summed on the device and read once, so no step waits for a GPU.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from nvs.models.learning import Batch, StepLoss
from nvs.models.team import Team

_FROM = 0.5  # of the budget; before that the model is too coarse to tell photos apart
_RECENCY = 6.0  # a step's weight is exp(this x its fraction of the budget)
_MIN_PHOTOS = 5
# A photo is a poor fit if its PSNR is below all of these bounds. A misplaced camera stays near 10 to 13 dB however good
# the model gets, while a sound but difficult view falls up to about a quarter short of the median.
_SHARE_OF_MEDIAN = 0.7
_BELOW_QUARTILE = 6.0  # dB under the lower quartile, which is far from the median where photos vary much
_GOOD_ENOUGH = 25.0  # dB


@dataclass(frozen=True)
class PoorFit:
    name: str  # of the view
    psnr: float  # dB
    median_psnr: float  # of all training photos


class PhotoErrors:
    def __init__(self, names: Sequence[str], device: torch.device) -> None:
        self._names = names
        self.sums = torch.zeros(2, len(names), device=device)  # [2, views]: weighted squared errors, and the weights

    def add(self, batch: Batch, losses: Sequence[StepLoss]) -> None:
        """`losses` are those of this rank's steps. Errors that are not finite do not count."""
        if batch.first.fraction < _FROM:
            return
        weight = math.exp(_RECENCY * batch.first.fraction)
        for step, loss in zip(batch.own, losses, strict=True):
            if loss.rays is None:
                error = loss.squared_error.nan_to_num(0, 0)
                self.sums[:, step.view].add_(torch.stack([error, error.sign()]), alpha=weight)
            else:
                views, errors = loss.rays[0], loss.rays[1].nan_to_num(0, 0)
                self.sums[0].index_add_(0, views, errors, alpha=weight)
                self.sums[1].index_add_(0, views, errors.sign(), alpha=weight)  # an ignored pixel's error is zero

    def poor_fits(self, team: Team) -> list[PoorFit]:
        """The worst first. All ranks must call this."""
        errors, weights = np.reshape(team.totals(*self.sums.flatten().tolist()), (2, -1))
        seen = np.flatnonzero(weights > 0)
        psnrs = -10 * np.log10((errors[seen] / weights[seen]).clip(1e-10))
        return find_poor_fits([self._names[index] for index in seen], psnrs)


def find_poor_fits(names: Sequence[str], psnrs: np.ndarray) -> list[PoorFit]:
    """The low outliers among `psnrs` [photos], the worst first."""
    if len(names) < _MIN_PHOTOS:
        return []
    quartile, median = np.percentile(psnrs, [25, 50]).tolist()
    bound = min(_SHARE_OF_MEDIAN * median, quartile - _BELOW_QUARTILE, _GOOD_ENOUGH)
    return [PoorFit(names[index], float(psnrs[index]), median) for index in np.argsort(psnrs) if psnrs[index] < bound]
