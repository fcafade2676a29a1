import numpy as np
import pytest
from PIL import ImageColor

from nvs.formats.images.plot import COLORS, line_plot


def pixels_of(picture, index):
    """The x and y of a series' pixels."""
    return np.nonzero((picture == ImageColor.getrgb(COLORS[index])).all(2))[::-1]


@pytest.mark.parametrize(("log_x", "share"), [(False, 9 / 99), (True, 0.5)])
def test_points_lie_where_their_values_say(log_x, share):
    picture = line_plot({"": ([1, 10, 100], [0, 5, 0])}, "x", "y", log_x=log_x)
    x, y = pixels_of(picture, 0)
    assert (x[y == y.min()].mean() - x.min()) / np.ptp(x) == pytest.approx(share, abs=0.01)


def test_series_share_the_axes():
    picture = line_plot({"low": ([0, 1], [1, 1]), "high": ([0, 1], [2, 2])}, "x", "y", size=(400, 300))
    assert picture.shape == (300, 400, 3)
    assert np.median(pixels_of(picture, 0)[1]) > np.median(pixels_of(picture, 1)[1]) + 150


@pytest.mark.parametrize("values", [[], [0], [3], [np.nan, 2, -1, np.inf], [1e-30, 1e30]])
@pytest.mark.parametrize("log", [False, True])
def test_any_values_can_be_drawn(values, log):
    picture = line_plot({"": (values, values)}, "x", "y", log_x=log, log_y=log, size=(200, 150))
    drawable = any(np.isfinite(value) and (value > 0 or not log) for value in values)
    assert bool(len(pixels_of(picture, 0)[0])) == drawable
