"""An optimiser for a few numbers per photo, which may get only a dozen gradients in a whole run."""

from dataclasses import dataclass

import numpy as np

_MOMENTUM = 0.6
_MEMORY = 0.9  # of the squared gradient


@dataclass(frozen=True)
class StepSizes:
    first: float
    longest: float
    last: float  # the longest, at the end of the run
    shortest: float
    growth: float  # the factor after a gradient that agrees with those before it
    shrinkage: float


class RpropAdam:
    """Adam in which each number has a stride of its own, which grows while its gradients agree and else shrinks.

    No fixed rate would do: one capture's poses are off by ten pixels, and another's by a tenth of one.
    """

    def __init__(self, values: np.ndarray, strides: StepSizes) -> None:
        self._limits = strides
        zeros = np.zeros_like(values)
        self.state = np.stack([values, zeros, zeros, zeros, zeros + strides.first])  # all that resuming needs

    @property
    def values(self) -> np.ndarray:
        """[rows, numbers]; it may be changed in place."""
        return self.state[0]

    def step(self, gradient: np.ndarray, fraction: float) -> None:
        """Rows whose gradient is zero were not looked at, and rest."""
        rows = gradient.any(1) & np.isfinite(gradient).all(1)
        gradient, limits = gradient[rows], self._limits
        values, mean, power, count, stride = self.state[:, rows]
        agreement = gradient * mean
        stride *= np.where(agreement > 0, limits.growth, np.where(agreement < 0, limits.shrinkage, 1))
        stride = stride.clip(limits.shortest, limits.longest * (limits.last / limits.longest) ** fraction**2)
        count += 1
        mean += (gradient - mean) * (1 - _MOMENTUM) / (1 - _MOMENTUM**count)
        power += (gradient**2 - power) * (1 - _MEMORY) / (1 - _MEMORY**count)
        values -= stride * mean / np.sqrt(power + 1e-60)
        self.state[:, rows] = values, mean, power, count, stride
