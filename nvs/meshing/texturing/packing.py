"""This module packs charts by their outlines into a grid of cells, the largest first, each at the first place it fits.

A chart owns every cell whose center is within one cell of it along both axes. Those are the texels that bilinear
filtering reads in the mipmap that has one texel for each cell. So neither that mipmap nor any finer one mixes charts.
"""

import numpy as np

from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.meshing.texturing.charts import chart_bounds

NO_CHART = -1
_MARGIN = 0.51  # cells from a chart's rectangle to its lowest corner, so that it owns none outside
_SMALL_SIDE = 16  # in cells


def pack_charts(
    uvs: np.ndarray, faces: np.ndarray, charts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray] | None:
    """Place the charts, whose `uvs` [T, 2] are in cells, in a strip that is `width` cells wide.

    Return the moved UVs and the chart that owns each cell [H, width], or None if they take over twice the square.
    """
    low, high = chart_bounds(uvs, charts)
    uvs, sizes = uvs - low[charts] + _MARGIN, np.ceil(high - low + _MARGIN + 0.5).astype(np.int64)
    if sizes.max() > width:
        return None
    runs, first_runs = _outline_runs(uvs, faces, charts, sizes)
    order = np.argsort(-np.add.reduceat(runs[:, 2], first_runs[:-1]) * sizes.prod(1), kind="stable")
    owners, corners = np.full((2 * width, width), NO_CHART, np.int32), np.full_like(sizes, -1)
    spans, first_rows = (
        np.tile(np.arange(width, 0, -1, dtype=np.int32), (2 * width, 1)),
        np.zeros((_SMALL_SIDE + 1,) * 2, int),
    )
    _place_charts(order, sizes, runs, first_runs, first_rows, spans, owners, corners, jobs=1)
    return None if corners.min() < 0 else (uvs + corners[charts], owners[: (corners + sizes)[:, 1].max()])


def _outline_runs(
    uvs: np.ndarray, faces: np.ndarray, charts: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the runs of owned cells [R, 3] as row, column and length, and where each chart's start [C + 1]."""
    pitches = sizes[:, 0] + 1  # An empty column ends each row's last run.
    offsets = np.append(0, (pitches * sizes[:, 1]).cumsum())
    owned = np.zeros(offsets[-1], np.int8)
    _mark_cells(uvs, faces, charts, offsets, pitches, owned, jobs=1)
    starts, ends = np.flatnonzero(np.diff(owned, prepend=np.int8(0))).reshape(-1, 2).T
    chart = np.searchsorted(offsets, starts, "right") - 1
    runs = np.column_stack([*np.divmod(starts - offsets[chart], pitches[chart]), ends - starts])
    return runs, np.searchsorted(starts, offsets)


@Kernel
def _mark_cells(
    jobs: Jobs, uvs: Memory, faces: Memory, charts: Memory, offsets: Memory, pitches: Memory, owned: Memory
) -> None:
    """Mark a cell unless an axis or an edge separates a face from the square of two cells about the cell's center."""
    for _ in jobs:
        for face in range(len(faces)):
            i, j, k = faces[face, 0], faces[face, 1], faces[face, 2]
            xs, ys, chart = (uvs[i, 0], uvs[j, 0], uvs[k, 0]), (uvs[i, 1], uvs[j, 1], uvs[k, 1]), charts[i]
            winding = np.sign((xs[1] - xs[0]) * (ys[2] - ys[0]) - (ys[1] - ys[0]) * (xs[2] - xs[0]))
            for y in range(int(min(ys) - 0.5), int(np.ceil(max(ys) + 0.5))):
                for x in range(int(min(xs) - 0.5), int(np.ceil(max(xs) + 0.5))):
                    touches = True
                    for corner in range(3):
                        dx, dy = xs[corner] - xs[corner - 1], ys[corner] - ys[corner - 1]
                        inside = winding * (dx * (y + 0.5 - ys[corner]) - dy * (x + 0.5 - xs[corner]))
                        touches &= inside + abs(dx) + abs(dy) >= 0
                    if touches:
                        owned[offsets[chart] + y * pitches[chart] + x] = 1


@inline
def _first_fit(runs: Memory, size: Memory, spans: Memory, top: int) -> tuple[int, int]:
    """Return the first column and row, from row `top` on, at which all of a chart's `runs` are free, or else -1."""
    for y in range(top, len(spans) - size[1] + 1):
        x = 0
        while x + size[0] <= spans.shape[1]:
            skip = 0
            for run in range(len(runs)):
                span = spans[y + runs[run, 0], x + runs[run, 1]]
                if span < runs[run, 2]:
                    skip = abs(span)
                    break
            if not skip:
                return x, y
            x += skip
    return -1, -1


@inline
def _measure_spans(owners: Memory, spans: Memory, end: int) -> None:
    """In one row, count up to column `end` how many cells from each on are free, or negatively how many are taken."""
    span = spans[end] if end < len(spans) else 0
    for x in range(end - 1, -1, -1):
        span = max(span, 0) + 1 if owners[x] == NO_CHART else min(span, 0) - 1
        spans[x] = span


@Kernel
def _place_charts(
    jobs: Jobs,
    order: Memory,
    sizes: Memory,
    runs: Memory,
    first_runs: Memory,
    first_rows: Memory,
    spans: Memory,
    owners: Memory,
    corners: Memory,
) -> None:
    """A small chart's search starts in the row where the last of its size was put, which `first_rows` holds."""
    for _ in jobs:
        for chart in order:
            own, width, height = runs[first_runs[chart] : first_runs[chart + 1]], sizes[chart, 0], sizes[chart, 1]
            is_small = max(width, height) <= _SMALL_SIDE
            x, y = _first_fit(own, sizes[chart], spans, first_rows[width, height] if is_small else 0)
            if x < 0:
                return
            corners[chart, 0], corners[chart, 1] = x, y
            if is_small:
                first_rows[width, height] = y
            for run in range(len(own)):
                for column in range(x + own[run, 1], x + own[run, 1] + own[run, 2]):
                    owners[y + own[run, 0], column] = chart
            for below in range(y, y + height):
                _measure_spans(owners[below], spans[below], x + width)
