"""Reporting on a run while it trains, on the live display and in log.jsonl."""

import json
import math
import time
from pathlib import Path
from statistics import fmean

import torch

from nvs import progress
from nvs.formats.files import ReplaceError, atomic_write
from nvs.models.method import StepLoss
from nvs.project.run_progress import TERM_PREFIX, read_log
from nvs.training.budget import Budget, Elapsed
from nvs.training.checkpoints import discard_new_file

_INTERVAL = 0.5  # seconds; reading a loss makes the host wait for a GPU, so it is not done at every step
_MAX_LINES = 1000
_MAX_SKIPPED_IN_A_ROW = 20
_PSNR_WINDOW = 50  # steps; the time constant of the moving average on display


class TrainLogger:
    def __init__(self, path: Path, budget: Budget, elapsed: Elapsed, task: progress.Task) -> None:
        self.psnr: float | None = None
        self.skipped_in_a_row = 0  # steps whose loss was not finite, as of the last report
        self.diverged = self._has_skipped = False
        self._path, self._budget, self._elapsed, self._task = path, budget, elapsed, task
        self._lines = [line for line in read_log(path) if line["step"] <= elapsed.steps]
        self._pending: list[dict[str, torch.Tensor]] = []
        self._reported_at, self._reported_step = time.perf_counter(), elapsed.steps
        self._logged_fraction = -1.0

    def add(self, losses: list[StepLoss]) -> None:
        self._pending += [{"total": loss.total, "mse": loss.squared_error, **loss.terms} for loss in losses]

    @property
    def due(self) -> bool:
        return time.perf_counter() - self._reported_at > _INTERVAL

    def report(self, counts: dict[str, int]) -> None:
        """Show and log the means over the steps since the last report."""
        if not (rows := self._read_pending()):
            return
        now, steps, fraction = time.perf_counter(), self._elapsed.steps, self._budget.fraction(self._elapsed)
        step_seconds = (now - self._reported_at) / max(steps - self._reported_step, 1)
        self._reported_at, self._reported_step = now, steps
        if not (finite := [row for row in rows if self._check_finite(row)]):
            return
        loss = fmean(row.pop("total") for row in finite)
        psnr = fmean(-10 * math.log10(max(row.pop("mse"), 1e-10)) for row in finite)
        self.psnr = psnr if self.psnr is None else psnr + (self.psnr - psnr) * math.exp(-len(rows) / _PSNR_WINDOW)

        whole = self._budget.seconds or step_seconds * (self._budget.steps or 0)
        shown = "".join(f"  {count:,} {name}" for name, count in counts.items())
        self._task.update(fraction, f"step {steps:,}  PSNR {self.psnr:.1f} dB{shown}", whole * (1 - fraction))
        if fraction == 1 or fraction - self._logged_fraction >= 1 / _MAX_LINES:
            line = {"step": steps, "seconds": round(self._elapsed.seconds, 2), "loss": round(loss, 6)}
            line |= {"psnr": round(self.psnr, 3), **counts}
            for name in dict.fromkeys(name for row in finite for name in row):  # they add up to the loss
                line[TERM_PREFIX + name] = float(f"{fmean(row.get(name, 0) for row in finite):.6g}")
            self._lines.append(line)
            self._logged_fraction = fraction

    def _read_pending(self) -> list[dict[str, float]]:
        """Copy all their numbers from the device in one transfer. Steps that did nothing are left out."""
        pending, self._pending = self._pending, []
        numbers = iter(torch.stack([value for row in pending for value in row.values()]).tolist() if pending else ())
        rows = [{name: next(numbers) for name in row} for row in pending]
        return [row for row in rows if not row["mse"] < 0]

    def _check_finite(self, row: dict[str, float]) -> bool:
        """Return whether a step's numbers are finite, and keep count of the steps whose numbers are not."""
        finite = all(map(math.isfinite, row.values()))
        if not (finite or self._has_skipped):
            progress.note("A step's loss was not a number. Such steps are skipped.")
            self._has_skipped = True
        self.skipped_in_a_row = 0 if finite else self.skipped_in_a_row + 1
        self.diverged |= self.skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW
        return finite

    def save(self) -> None:
        """The log only describes the run, so one that cannot be written is no reason to stop."""
        try:
            with atomic_write(self._path) as temporary:
                temporary.write_text("".join(json.dumps(line) + "\n" for line in self._lines), encoding="utf-8")
        except OSError as error:
            progress.note(f"Cannot write the log {self._path}: {error.strerror}. The model is not affected.")
        except ReplaceError as error:
            progress.note(f"{discard_new_file(error)} The model is not affected.")
