"""The two outside programs that nvs is measured with. Either may be missing."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.benchmarks.measuring import BenchError, measure

# A scene's steps and splats for the yardstick, and its seconds on the machine that the targets were set on.
_YARDSTICK_RUNS = {"fox480": (1500, 40_000, 43), "garden": (2500, 250_000, 195), "lego": (3000, 120_000, 290)}


@dataclass(frozen=True)
class Mark:
    seconds: float  # in the training loop
    psnr: float | None  # None if the yardstick is missing, and `seconds` is only the usual figure


@dataclass
class Yardstick:
    """A baseline trainer. Machines drift, so its times are taken anew in each run of the benchmarks."""

    script: Path
    _marks: dict = field(default_factory=dict)

    @property
    def files(self):
        return list(self.script.parent.glob("*.py")) if self.script.is_file() else []

    def mark(self, scene):
        steps, splats, usual_seconds = _YARDSTICK_RUNS[scene]
        if not self.files:
            return Mark(usual_seconds, None)
        if scene not in self._marks:
            output = measure([sys.executable, "-B", self.script, scene, steps, splats]).output
            if not (found := re.search(r"splats (\d+) s .* PSNR ([\d.]+)", output)):
                raise BenchError(f"the yardstick printed no seconds and PSNR: {output!r}")
            self._marks[scene] = Mark(float(found[1]), float(found[2]))
        return self._marks[scene]

    def scaled(self, seconds):
        """A time that was set for the reference machine, on this one."""
        return seconds * self.mark("fox480").seconds / _YARDSTICK_RUNS["fox480"][2]


@dataclass(frozen=True)
class Scorer:
    """Scores files against the truth without importing nvs."""

    script: Path

    @property
    def files(self):
        return [self.script] if self.script.is_file() else []

    def score(self, kind, ours, truth):
        """Empty if the scorer is missing."""
        return measure([sys.executable, self.script, kind, ours, truth]).result if self.files else {}
