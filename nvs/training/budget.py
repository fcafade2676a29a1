"""How long a run may train."""

import math
import re
from dataclasses import dataclass

from nvs.errors import NvsError

_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_DURATION = re.compile(rf"(?:{_NUMBER}h)?(?:{_NUMBER}m(?:in)?)?(?:{_NUMBER}s)?")


@dataclass(frozen=True)
class Budget:
    """A number of steps, or of seconds in the training loop."""

    steps: int | None
    seconds: float | None

    def fraction(self, steps: int, seconds: float) -> float:
        """How much of the budget that much work has spent."""
        if self.steps is not None:
            return min(1.0, steps / self.steps) if self.steps else 1.0
        return min(1.0, seconds / self.seconds) if self.seconds else 1.0

    def steps_within(self, taken: int, wanted: int) -> int:
        """As many of the `wanted` further steps as it allows."""
        return wanted if self.steps is None else min(wanted, self.steps - taken)

    def __str__(self) -> str:
        if self.steps is not None:
            return f"{self.steps:,} steps"
        minutes, seconds = divmod(self.seconds or 0, 60)
        return " ".join(f"{value:.4g} {unit}" for value, unit in ((minutes, "min"), (seconds, "s")) if value)


def parse_duration(duration: str | float) -> float:
    """Seconds, from a number of them or from text such as 90s, 5m or 1h30m."""
    if isinstance(duration, str):
        parts = _DURATION.fullmatch(duration.lower().replace(" ", ""))
        seconds = (
            sum(float(part or 0) * unit for part, unit in zip(parts.groups(), (3600, 60, 1), strict=True))
            if parts
            else 0
        )
    else:
        seconds = duration
    if not 0 < seconds < math.inf:
        raise NvsError(f"{duration!r} is not a length of time. Give it with a unit, such as 90s, 5m or 1h30m.")
    return float(seconds)
