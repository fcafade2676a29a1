"""This module draws line plots with Pillow. `nvs eval` draws its curves on machines that have no plotting library."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

# These are Okabe and Ito's colours, which colour-blind readers can tell apart.
COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")

_SUPERSAMPLE = 3  # Pillow's lines have hard edges, so everything is drawn this much larger and then reduced
_EM = 13 * _SUPERSAMPLE  # the height of letters, and the unit of margins
_INK, _GRID = "#333333", "#e4e4e4"
_MAX_MARKERS = 30  # a series of no more points than this has a dot on each


@dataclass(frozen=True)
class _Axis:
    low: float  # these two are logarithms if `log` is
    high: float
    log: bool

    @classmethod
    def spanning(cls, values: np.ndarray, log: bool) -> "_Axis":
        values = np.log10(values) if log else values
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        margin = 0.04 * (high - low) if high - low > 1e-9 * abs(high) else 0.1 * abs(high) or 1.0
        return cls(low - margin, high + margin, log)

    def to_pixels(self, values: np.ndarray, start: float, end: float) -> np.ndarray:
        return start + (end - start) * ((np.log10(values) if self.log else values) - self.low) / (self.high - self.low)

    def ticks(self) -> np.ndarray:
        if not self.log:
            return _even_ticks(self.low, self.high)
        span = self.high - self.low
        if span < 1:
            return _even_ticks(10**self.low, 10**self.high)
        decades = 10.0 ** np.arange(math.floor(self.low), math.ceil(self.high), math.ceil(span / 8))
        ticks = np.outer(decades, (1, 2, 5) if span < 3 else (1,)).ravel()
        return ticks[(ticks >= 10**self.low) & (ticks <= 10**self.high)]


def line_plot(
    series: Mapping[str, tuple[ArrayLike, ArrayLike]],
    x_label: str,
    y_label: str,
    *,
    title: str = "",
    log_x: bool = False,
    log_y: bool = False,
    size: tuple[int, int] = (720, 420),
) -> np.ndarray:
    """Return uint8 [height, width, 3]. `series` maps each line's name to its x [N] and y [N].

    Points that are not finite, or not positive on a logarithmic axis, are left out. An empty name has no legend.
    """
    lines = {name: _drawable(np.array(values, float).T, log_x, log_y) for name, values in series.items()}
    points = np.concatenate([np.empty((0, 2)), *lines.values()])
    x_axis, y_axis = _Axis.spanning(points[:, 0], log_x), _Axis.spanning(points[:, 1], log_y)
    image = Image.new("RGB", (size[0] * _SUPERSAMPLE, size[1] * _SUPERSAMPLE), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(_EM)

    left = 1.2 * _EM + max(draw.textlength(_format_tick(tick), font) for tick in y_axis.ticks())
    right, bottom = image.width - 1.5 * _EM, image.height - 3.6 * _EM
    draw.text((image.width / 2, 0.6 * _EM), title, _INK, ImageFont.load_default(1.2 * _EM), "mt")
    x, y = 3 * _EM + draw.textlength(y_label, font), (3 if title else 1.2) * _EM
    draw.text((0.7 * _EM, y), y_label, _INK, font, "lm")
    for name, color in zip(lines, cycle(COLORS)):
        if name:
            width = 3 * _EM + draw.textlength(name, font)
            x, y = (left, y + 1.4 * _EM) if x + width > image.width else (x, y)
            draw.line([(x, y), (x + 1.2 * _EM, y)], color, 3 * _SUPERSAMPLE)
            draw.text((x + 1.6 * _EM, y), name, _INK, font, "lm")
            x += width
    top = y + 1.2 * _EM

    for tick, x in zip(x_axis.ticks(), x_axis.to_pixels(x_axis.ticks(), left, right), strict=True):
        draw.line([(x, top), (x, bottom)], _GRID, _SUPERSAMPLE)
        draw.text((x, bottom + 0.5 * _EM), _format_tick(tick), _INK, font, "mt")
    for tick, y in zip(y_axis.ticks(), y_axis.to_pixels(y_axis.ticks(), bottom, top), strict=True):
        draw.line([(left, y), (right, y)], _GRID, _SUPERSAMPLE)
        draw.text((left - 0.5 * _EM, y), _format_tick(tick), _INK, font, "rm")
    draw.line([(left, top), (left, bottom), (right, bottom)], _INK, _SUPERSAMPLE)
    draw.text(((left + right) / 2, bottom + 2 * _EM), x_label, _INK, font, "mt")

    for line, color in zip(lines.values(), cycle(COLORS)):
        xs, ys = x_axis.to_pixels(line[:, 0], left, right), y_axis.to_pixels(line[:, 1], bottom, top)
        pixels = list(zip(xs, ys, strict=True))
        if len(pixels) > 1:
            draw.line(pixels, color, 2 * _SUPERSAMPLE, "curve")
        for pixel in pixels if len(pixels) <= _MAX_MARKERS else ():
            draw.circle(pixel, 3 * _SUPERSAMPLE, color)
    return np.array(image.reduce(_SUPERSAMPLE))


def _drawable(points: np.ndarray, log_x: bool, log_y: bool) -> np.ndarray:
    """Keep those of the points [N, 2] that the axes can show."""
    return points[(np.isfinite(points) & ((points > 0) | (not log_x, not log_y))).all(1)]


def _even_ticks(low: float, high: float) -> np.ndarray:
    decade = 10.0 ** math.floor(math.log10((high - low) / 8))
    step = next(factor * decade for factor in (1, 2, 5, 10, 20) if (high - low) / (factor * decade) <= 8)
    return step * np.arange(math.ceil(low / step), math.floor(high / step) + 1)


def _format_tick(value: float) -> str:
    return f"{value:,.9g}"


def label_panel(panel: Image.Image, title: str, span: float, unit: str, ink: tuple[int, int, int]) -> None:
    """Draw a title, a left border and a scale bar on an orthographic view that is `span` wide. `unit` is a plural."""
    draw, font, bottom = ImageDraw.Draw(panel), ImageFont.load_default(15), panel.height
    bar = 10 ** float(np.floor(np.log10(span / 2)))
    draw.line([12, bottom - 12, 12 + bar * panel.width / span, bottom - 12], ink, 2)
    draw.text((12, bottom - 34), f"{bar:g} {unit.removesuffix('s') if bar == 1 else unit}", ink, font)
    draw.text((12, 8), title, ink, font)
    draw.line([0, 0, 0, bottom], ink)
