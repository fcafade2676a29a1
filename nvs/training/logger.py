"""Reporting on a run as it goes: the live display, and log.jsonl."""

import json
import math
import time
from pathlib import Path

import torch

from nvs import progress
from nvs.formats.files import ReplaceError, atomic_write
from nvs.models.method import StepLoss
from nvs.progress import Task
from nvs.training.budget import Budget
from nvs.training.checkpoints import Spent, discard_kept

_INTERVAL = 0.5  # seconds; reading the loss makes the host wait for a GPU, so it is not done at every step
_MOST_LINES = 1000
_MOST_IN_A_ROW = 20
_MEMORY = 50  # steps that the PSNR on display is averaged over, roughly


class TrainLogger:
    def __init__(self, path: Path, budget: Budget, spent: Spent, task: Task) -> None:
        self.psnr: float | None = None
        self.broken = False  # whether too many steps in a row were skipped
        self._path, self._budget, self._task = path, budget, task
        self._lines = _lines_until(path, spent.steps)
        self._pending: list[torch.Tensor] = []
        self._reported_at, self._reported_step = time.perf_counter(), spent.steps
        self._logged_fraction = -1.0
        self._skipped = self._in_a_row = 0

    def add(self, losses: list[StepLoss]) -> None:
        self._pending += [figure for loss in losses for figure in (loss.total, loss.squared_error)]

    @property
    def due(self) -> bool:
        return time.perf_counter() - self._reported_at > _INTERVAL

    @property
    def last_was_good(self) -> bool:
        """As of the last report."""
        return not self._in_a_row

    def report(self, spent: Spent, summary: dict[str, int]) -> None:
        if not self._pending:
            return
        losses, errors = torch.stack(self._pending).view(-1, 2).cpu().T
        now, good = time.perf_counter(), losses.isfinite() & errors.isfinite()
        pace = (now - self._reported_at) / max(spent.steps - self._reported_step, 1)
        self._pending, self._reported_at, self._reported_step = [], now, spent.steps
        self._count_skipped(good.tolist())
        if not good.any():
            return
        loss, psnr = losses[good].mean().item(), -10 * errors[good].clamp(min=1e-10).log10().mean().item()
        self.psnr = psnr if self.psnr is None else psnr + (self.psnr - psnr) * math.exp(-len(losses) / _MEMORY)

        fraction = self._budget.fraction(spent.steps, spent.seconds)
        whole = self._budget.seconds or pace * (self._budget.steps or 0)
        counts = "".join(f"  {count:,} {name}" for name, count in summary.items())
        self._task.update(fraction, f"step {spent.steps:,}  PSNR {self.psnr:.1f} dB{counts}", whole * (1 - fraction))
        if fraction == 1 or fraction - self._logged_fraction >= 1 / _MOST_LINES:
            line = {"step": spent.steps, "seconds": round(spent.seconds, 2), "loss": round(loss, 6)}
            self._lines.append(json.dumps(line | {"psnr": round(self.psnr, 3)} | summary) + "\n")
            self._logged_fraction = fraction

    def _count_skipped(self, good: list[bool]) -> None:
        if not all(good) and not self._skipped:
            progress.note("A step's loss was not a number. Such steps are skipped.")
        for is_good in good:
            self._skipped += not is_good
            self._in_a_row = 0 if is_good else self._in_a_row + 1
            self.broken |= self._in_a_row >= _MOST_IN_A_ROW

    def save(self) -> None:
        """The log only describes the run, so one that cannot be written is no reason to stop."""
        try:
            with atomic_write(self._path) as temporary:
                temporary.write_text("".join(self._lines), encoding="utf-8")
        except OSError as error:
            progress.note(f"Cannot write the log {self._path}: {error.strerror}. The model is not affected.")
        except ReplaceError as error:
            progress.note(f"{discard_kept(error)} The model is not affected.")


def _lines_until(path: Path, step: int) -> list[str]:
    """The log of a run that is being resumed at `step`. A log that is lost or damaged is no reason to stop."""
    try:
        lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
        return [line for line in lines if json.loads(line)["step"] <= step]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return []
