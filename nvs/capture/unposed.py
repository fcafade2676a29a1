"""A capture whose poses are left for training to find."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.capture.loaders.source import FEWEST_PHOTOS, require_shots
from nvs.capture.shots import Capture, Optics, Shot
from nvs.errors import NvsError
from nvs.geometry.lens import Lens
from nvs.geometry.paths import look_at

USUAL_FOV = 65.0  # degrees across the long side: a phone's main camera

_LEVEL = look_at(np.zeros(3), np.array([0.0, 1.0, 0.0]))


def forget_placeholder_poses(capture: Capture) -> None:
    """One pose for all of many pictures is how a dataset says that it has none. They then count as photos."""
    poses = np.array([shot.pose for shot in capture.shots if shot.pose is not None and shot.time is None])
    if len(poses) < FEWEST_PHOTOS or not (poses == poses[0]).all():
        return
    progress.note("All the source's cameras have the same pose, so the poses are estimated from the pictures.")
    capture.kind, capture.stated_up = "photos", None
    capture.points, capture.colors = capture.points[:0], capture.colors[:0]
    capture.shots = [_as_photo(shot) for shot in capture.shots]


def _as_photo(shot: Shot) -> Shot:
    """Its lens is still the best first guess."""
    lens = shot.lens
    assert lens is not None
    optics: Optics = "equirectangular" if lens.is_panorama else "fisheye" if "FISHEYE" in lens.model else "perspective"
    info = replace(shot.info, focal=lens.fx)
    return replace(shot, info=info, optics=optics, lens=None, pose=None, depth_bounds=None)


def drop_poses(capture: Capture, source: Path, fov: float | None) -> None:
    """Stand every camera at the origin, upright and facing +Y. Of what a posed source knows, only its lenses stay.

    `fov` is in degrees across the long side, and wins over what the source says.
    """
    if any(shot.is_panorama or shot.optics == "fisheye" for shot in capture.shots):
        raise NvsError(
            "Training cannot find the poses of panoramas or fisheyes. Give their folder, without --no-poses."
        )
    if fov is None and any(shot.lens is None and shot.info.focal is None for shot in capture.shots):
        progress.note(
            f"The photos do not state their focal length, so they are taken to span {USUAL_FOV:g}° on their long side. "
            "If they do not, give --fov."
        )
    kept_back = [shot.name for shot in capture.shots if shot.split not in (None, "train")]
    capture.left_out |= dict.fromkeys(
        kept_back, "it is not for training, so would never get a pose; nothing need be done"
    )
    shots = [shot for shot in capture.shots if shot.name not in capture.left_out]
    capture.shots = [replace(shot, lens=_lens(shot, fov), pose=_LEVEL, split=None, depth_bounds=None) for shot in shots]
    require_shots(capture, source)
    capture.points, capture.colors, capture.has_poses = capture.points[:0], capture.colors[:0], False


def _lens(shot: Shot, fov: float | None) -> Lens:
    if fov is None and shot.lens is not None:
        return shot.lens
    (width, height), stated = shot.size, shot.info.focal if fov is None else None
    focal = stated or max(width, height) / 2 / float(np.tan(np.radians(fov or USUAL_FOV) / 2))
    return Lens("PINHOLE", width, height, focal, focal, width / 2, height / 2)
