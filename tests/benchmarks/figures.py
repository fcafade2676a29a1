"""A measured figure with its target, and the table of them."""

from dataclasses import dataclass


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
        if self.value is None:
            return "not measured"
        if not self.target:
            return ""
        high_enough = self.at_least is None or self.value >= self.at_least
        low_enough = self.at_most is None or self.value <= self.at_most
        return "met" if high_enough and low_enough else "MISSED"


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
