"""A measured figure with its target, and the table of them."""

import math
from dataclasses import dataclass, replace

_PSNR_MARGIN = 0.25  # dB; two runs with the same time budget do not take the same number of steps


@dataclass(frozen=True)
class Figure:
    name: str
    value: float | None  # None if it could not be measured
    at_least: float | None = None
    at_most: float | None = None
    note: str = ""
    curve: tuple[str, str, float] | None = None  # for a held-out PSNR: its scene, who reached it, and in what seconds

    @property
    def target(self):
        bounds = ((">=", self.at_least), ("<=", self.at_most))
        return " ".join(f"{sign} {_number(bound)}" for sign, bound in bounds if bound is not None)

    @property
    def verdict(self):
        if self.value is None or not math.isfinite(self.value):
            return "NOT MEASURED"
        if not self.target:
            return ""
        high_enough = self.at_least is None or self.value >= self.at_least
        low_enough = self.at_most is None or self.value <= self.at_most
        return "met" if high_enough and low_enough else "MISSED"

    @property
    def failed(self):
        return self.verdict not in ("", "met")


def no_slower(name, runs, baseline_runs, margin=1.1):
    """Compare the fastest runs, given as measurements or seconds, because other jobs only ever add time."""
    new, old = (min(getattr(run, "seconds", run) for run in each) for each in (runs, baseline_runs))
    return Figure(name, new, at_most=margin * old, note=f"{new / old:.3f} times the baseline's {_number(old)}")


def no_worse(psnr, baseline_psnr):
    """Give a PSNR figure the target of matching the baseline's."""
    return replace(psnr, at_least=baseline_psnr.value - _PSNR_MARGIN)


def table(rows):
    """`rows` maps each row's name to its figures."""
    cells = [("row", "figure", "measured", "target", "", "")]
    for row, figures in rows.items():
        for index, figure in enumerate(figures):
            value = "" if figure.value is None else _number(figure.value)
            cells.append(("" if index else row, figure.name, value, figure.target, figure.verdict, figure.note))
    return aligned(cells)


def aligned(cells):
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
