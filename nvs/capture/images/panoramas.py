"""Equirectangular panoramas are told from other images, and cut into pinhole views, which are called faces."""

from dataclasses import replace
from functools import lru_cache

import cv2
import numpy as np

from nvs import progress
from nvs.capture.shots import Capture, Projection
from nvs.errors import NvsError
from nvs.formats.images.photos import UnreadableImage, read_image
from nvs.geometry.camera import Camera
from nvs.geometry.lens import Lens
from nvs.geometry.poses import rigid

_SAMPLE = 5  # images of one size that are tested for wrapping round
# Each face has a yaw and a pitch in degrees. They leave out the zenith, and the nadir with its tripod or hand.
FACES = tuple((45 * number, 25 if number % 2 else -25) for number in range(8))
_FIELD_OF_VIEW = np.radians(100)


def choose_projections(capture: Capture, given: Projection | None) -> None:
    """Unless a projection is `given`, a photo is a panorama if its metadata says so or those of its size wrap round."""
    shaped = {shot.size for shot in capture.shots if has_sphere_shape(*shot.size)}
    if given == "equirectangular" and not shaped:
        raise NvsError("No picture is twice as wide as it is high, as a whole panorama is. Leave out --lens.")
    round_sizes = {size for size in shaped if given is None and _most_wrap_round(capture, size)}
    kept = []
    for shot in capture.shots:
        is_panorama = shot.info.is_panorama or shot.size in round_sizes
        projection = given or ("equirectangular" if is_panorama else "perspective")
        if projection == "equirectangular" and shot.size not in shaped:
            capture.left_out[shot.name] = "it is not a panorama of the whole sphere; export it uncropped, at 2:1"
        else:
            kept.append(replace(shot, projection=projection))
    capture.shots = kept
    if given is None and (count := sum(shot.projection == "equirectangular" for shot in kept)):
        progress.note(f"Taking {count} of the pictures for 360° panoramas. If they are not, use --lens perspective.")


def _most_wrap_round(capture: Capture, size: tuple[int, int]) -> bool:
    shots, votes = [shot for shot in capture.shots if shot.size == size], []
    for shot in shots[:: -(-len(shots) // _SAMPLE)]:
        try:
            votes.append(wraps_round(shot.info.apply_orientation(read_image(shot.path, 256).pixels)))
        except UnreadableImage:
            continue  # It is left out when the photos are read.
    return 2 * sum(votes) > len(votes)


def has_sphere_shape(width: int, height: int) -> bool:
    return abs(width - 2 * height) <= 2


def wraps_round(pixels: np.ndarray) -> bool:
    """Tell whether an image's left edge continues from its right, and its top and bottom rows are nearly uniform."""
    rgb = np.ascontiguousarray(pixels[..., :3])
    small = cv2.resize(rgb, (256, 128), interpolation=cv2.INTER_AREA).astype(np.float32)
    seam, neighbours = np.abs(small[:, 0] - small[:, -1]).mean(), np.abs(np.diff(small, axis=1)).mean()
    # Columns that match only because both are plain, as beside an object in a studio, say nothing.
    unrelated = np.abs(small[:, :1] - small[:, 8:32]).mean() + np.abs(small[:, -1:] - small[:, -32:-8]).mean()
    poles = np.abs(np.diff(small[[0, -1]], axis=1)).mean()
    return bool(seam < 2.5 * neighbours and seam < 0.3 * unrelated and poles < 0.5 * neighbours)


def max_useful_width(max_size: int) -> int:
    """Return the width of a panorama whose faces are `max_size` pixels wide."""
    return 2 * round(max_size / 2 * np.pi / np.tan(_FIELD_OF_VIEW / 2))


def face_camera(lens: Lens, face: int, max_size: int) -> Camera:
    """Return a face's camera in the panorama's own frame. Its centre has the panorama's resolution."""
    side = max(1, min(max_size, round(2 * lens.fx * np.tan(_FIELD_OF_VIEW / 2))))
    focal, (right, up) = side / 2 / float(np.tan(_FIELD_OF_VIEW / 2)), np.radians(FACES[face])
    across = np.array([np.cos(right), 0, np.sin(right)])
    back = -np.array([np.sin(right) * np.cos(up), np.sin(up), -np.cos(right) * np.cos(up)])
    rotation = np.column_stack([across, np.cross(back, across), back])
    return Camera(side, side, focal, focal, side / 2, side / 2, rigid(rotation, np.zeros(3)))


@lru_cache(maxsize=len(FACES))
def face_map(lens: Lens, face: int, max_size: int) -> np.ndarray:
    """Return the map for `cv2.remap`, float32 [side, side, 2], in which pixel centres are whole numbers."""
    camera = face_camera(lens, face, max_size)
    x, y, z = np.moveaxis(camera.directions(camera.pixel_centres()), -1, 0)
    angles = np.stack([np.arctan2(x, -z), np.arctan2(-y, np.hypot(x, z))], -1)
    return (angles * (lens.fx, lens.fy) + (lens.cx - 0.5, lens.cy - 0.5)).astype(np.float32)


def panorama_rays(lens: Lens, pixels: np.ndarray) -> np.ndarray:
    """Return unit directions [N, 3], in the panorama's own frame, through its `pixels` [N, 2]."""
    right, down = lens.plane(pixels).T
    return np.column_stack([np.sin(right) * np.cos(down), -np.sin(down), -np.cos(right) * np.cos(down)])
