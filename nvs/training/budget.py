"""A run's budget, which is how long it may train, and how much of that has elapsed."""

import math
import re
from dataclasses import dataclass
from typing import Self

from nvs.errors import NvsError
from nvs.project.runs import BaseRun

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?")


@dataclass
class Elapsed:
    steps: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Budget:
    """Either a number of steps, or of seconds in the training loop."""

    steps: int | None
    seconds: float | None

    @classmethod
    def of(cls, run: BaseRun) -> Self:
        return cls(run.config.steps, run.config.seconds)

    def fraction(self, elapsed: Elapsed) -> float:
        spent, whole = (elapsed.seconds, self.seconds) if self.steps is None else (elapsed.steps, self.steps)
        return min(1.0, spent / whole) if whole else 1.0

    def __str__(self) -> str:
        if self.steps is not None:
            return f"{self.steps:,} steps"
        minutes, seconds = divmod(self.seconds or 0, 60)
        return " ".join(f"{value:.4g} {unit}" for value, unit in ((minutes, "min"), (seconds, "s")) if value)


def parse_duration(duration: str | float) -> float:
    """Return seconds, given a number of them or text such as 90s, 5m or 1h30m."""
    seconds = 0 if isinstance(duration, str) else duration
    if isinstance(duration, str) and (parts := _DURATION.fullmatch(duration.lower().replace(" ", ""))):
        seconds = sum(float(part or 0) * unit for part, unit in zip(parts.groups(), (3600, 60, 1), strict=True))
    if not 0 < seconds < math.inf:
        raise NvsError(f"{duration!r} is not a length of time. Give it with a unit, such as 90s, 5m or 1h30m.")
    return float(seconds)
