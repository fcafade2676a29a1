"""This module applies --split: the sparse-view protocol of DTU, from pixelNeRF (Yu et al. 2021) and RegNeRF.

It numbers a scan's cameras from 0. The inputs are the first 3, 6 or 9 of a fixed list, and the same 25 views are scored
each time. Fifteen views are badly exposed, and are never used.
"""

from dataclasses import replace

from nvs.capture.shots import Capture
from nvs.errors import NvsError
from nvs.formats.names import natural_order

SPLITS = {"dtu-1": 1, "dtu-3": 3, "dtu-6": 6, "dtu-9": 9}

_INPUTS = 25, 22, 28, 40, 44, 48, 0, 8, 13
_EXCLUDED = 3, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 36, 37, 38, 39
_TESTED = frozenset(range(49)).difference(_INPUTS, _EXCLUDED)
_CAMERA_COUNTS = 49, 64  # The larger scans add a ring of cameras after the same 49.


def apply_split(capture: Capture, split: str) -> None:
    """Keep only the inputs and the test views. The source's points are dropped, since all its photos made them."""
    if capture.needs_poses or capture.left_out or len(capture.shots) not in _CAMERA_COUNTS:
        raise NvsError(
            f"--split {split} counts the views of a DTU scan, so it needs all 49 or 64 of them, with their poses. "
            f"This source has {0 if capture.needs_poses else len(capture.shots)} that can be used, and "
            f"{len(capture.left_out)} that cannot."
        )
    inputs, shots = _INPUTS[: SPLITS[split]], sorted(capture.shots, key=lambda shot: natural_order(shot.name))
    capture.shots = [replace(shot, split="train" if n in inputs else "test") for n, shot in enumerate(shots)]
    unused = [shot.name for n, shot in enumerate(shots) if n not in inputs and n not in _TESTED]
    capture.leave_out_shots(dict.fromkeys(unused, f"the split {split} does not use it; nothing need be done"))
    capture.discard_points()
