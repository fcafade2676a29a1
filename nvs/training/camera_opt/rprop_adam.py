"""Adam (Kingma and Ba 2015) with a step size for each parameter, adapted as in Rprop (Riedmiller and Braun 1993).

A photo's few parameters may get only a dozen gradients in a whole run. No fixed learning rate would do, because one
capture's poses are off by ten pixels, and another's by a tenth of one.
"""

from dataclasses import dataclass

import numpy as np

_BETA1, _BETA2 = 0.6, 0.9


@dataclass(frozen=True)
class StepSizes:
    initial: float
    max: float
    final_max: float  # what `max` has decayed to at the end of the run
    min: float
    growth: float  # the factor after a gradient that has the sign of the first moment
    shrinkage: float  # the factor after one that has the other sign


class RpropAdam:
    def __init__(self, values: np.ndarray, sizes: StepSizes, decay: float = 0.0) -> None:
        """`decay` pulls the values towards a prior, as AdamW's does (Loshchilov and Hutter 2019)."""
        self._sizes, self._decay, zeros = sizes, decay, np.zeros_like(values)
        self.state = np.stack([values, zeros, zeros, zeros, zeros + sizes.initial])  # all that resuming needs
        self.values = self.state[0]  # [rows, parameters]; callers may change it in place

    def step(self, grad: np.ndarray, fraction: float, prior: np.ndarray | None = None) -> None:
        """A row whose gradient is zero is of a photo that was not used, and is skipped. The default `prior` is 0."""
        rows = grad.any(1) & np.isfinite(grad).all(1)
        grad, sizes = grad[rows], self._sizes
        values, first, second, count, size = self.state[:, rows]
        agreement = grad * first
        size *= np.where(agreement > 0, sizes.growth, np.where(agreement < 0, sizes.shrinkage, 1))
        size = size.clip(sizes.min, sizes.max * (sizes.final_max / sizes.max) ** fraction**2)
        count += 1
        first += (grad - first) * (1 - _BETA1) / (1 - _BETA1**count)
        second += (grad**2 - second) * (1 - _BETA2) / (1 - _BETA2**count)
        values -= size * self._decay * (values if prior is None else values - prior[rows])
        values -= size * first / np.sqrt(second + 1e-60)
        self.state[:, rows] = values, first, second, count, size
