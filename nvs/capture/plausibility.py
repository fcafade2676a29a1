"""Whether an imported lens could be a real one, judged by its numbers alone."""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from nvs.geometry.lens import Lens

_SHORTEST_FOCAL, _LONGEST_FOCAL = 0.04, 1e4  # of the long side; a pinhole at the first spans 171 degrees
_MOST_SQUEEZE = 4  # anamorphic lenses reach 2
_FARTHEST_CENTRE = 10  # sides from the middle; the principal point of a crop may well lie outside it
_MOST_DISTORTION = 0.5  # of a point's distance from the principal point; an action camera reaches 0.3


@lru_cache(maxsize=256)
def lens_fault(lens: Lens) -> str | None:
    """Why no camera has this lens, as a clause; or None."""
    if not lens.is_plausible or max(lens.width, lens.height) > 1e6:
        return "its camera's size or parameters are not valid"
    if lens.is_panorama:
        return None
    side, size = max(lens.width, lens.height), f"{lens.width}x{lens.height}"
    if (focal := min(lens.fx, lens.fy)) < _SHORTEST_FOCAL * side:
        return f"its focal length of {focal:.4g} is too short to be in pixels at {size}, and may be in millimetres"
    if (focal := max(lens.fx, lens.fy)) > _LONGEST_FOCAL * side:
        return f"its focal length of {focal:.4g} pixels is too long for any lens at {size}"
    if focal > _MOST_SQUEEZE * min(lens.fx, lens.fy):
        return f"its focal lengths of {lens.fx:.4g} and {lens.fy:.4g} pixels differ more than those of any lens"
    if max(abs(lens.cx / lens.width - 0.5), abs(lens.cy / lens.height - 0.5)) > _FARTHEST_CENTRE:
        return f"its principal point, {lens.cx:.4g}, {lens.cy:.4g}, lies far outside its {size} pixels"
    if 0 < lens.cx < 1 and 0 < lens.cy < 1 and side > 2:
        return f"its principal point, {lens.cx:.4g}, {lens.cy:.4g}, seems to be a fraction of the size, not pixels"
    if any(lens.coefficients) and not _distortion(lens) <= _MOST_DISTORTION:
        coefficients = ", ".join(f"{value:.4g}" for value in lens.coefficients)
        return f"its distortion coefficients ({coefficients}) bend the picture more than any lens does"
    return None


def _distortion(lens: Lens) -> float:
    """The largest relative displacement on the ellipse that touches the picture's edges, out to 45 degrees.

    The corners are not tried, since a sound polynomial often runs away there, beyond the features it was fitted to.
    """
    angles = np.arange(8) * np.pi / 4
    radii = np.minimum([lens.width / 2 / lens.fx, lens.height / 2 / lens.fy], 1)
    plane = np.stack([np.cos(angles), np.sin(angles)], axis=-1) * radii  # [8, 2]
    ideal = replace(lens, coefficients=(0.0,) * len(lens.coefficients)).pixels(plane)
    with np.errstate(all="ignore"):
        moved = np.linalg.norm(lens.pixels(plane) - ideal, axis=-1)
        return float(np.max(moved / np.linalg.norm(ideal - (lens.cx, lens.cy), axis=-1)))
