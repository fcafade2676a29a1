"""crop.json: the box that the project's exports are cut to."""

from dataclasses import asdict, dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.files import read_json, write_json
from nvs.formats.records import record_from_json
from nvs.geometry.box import Box
from nvs.project.directory import Project

CROP = "crop.json"


@dataclass(frozen=True)
class _Stored:
    centre: tuple[float, float, float]
    size: tuple[float, float, float]
    quaternion: tuple[float, float, float, float] = (1, 0, 0, 0)  # w, x, y, z
    cameras_digest: str | None = None  # other cameras have another frame, in which the box means nothing

    def __post_init__(self) -> None:
        if min(self.size) <= 0 or not 1e-6 < max(map(abs, self.quaternion)) < 1e6:
            raise TypeError('"size" must be above 0, and "quaternion" a rotation')


def read_crop(project: Project) -> Box | None:
    """In the project frame. None if there is none for these cameras."""
    path = project.root / CROP
    if not path.exists():
        return None
    try:
        stored = record_from_json(_Stored, read_json(path))
    except TypeError as error:
        raise NvsError(f"{path} does not hold a box: {error}. Correct it, or delete it.") from error
    if stored.cameras_digest not in (None, project.cameras_digest):
        progress.note(f"{path} is not used: it was made before the project's cameras changed.")
        return None
    axes = Rotation.from_quat(np.roll(stored.quaternion, -1)).as_matrix()
    return Box(np.array(stored.centre, float), np.array(stored.size, float), axes)


def write_crop(project: Project, box: Box | None) -> None:
    """None removes it."""
    path = project.own_path(CROP)
    if box is None:
        path.unlink(missing_ok=True)
        return
    quaternion = np.roll(Rotation.from_matrix(box.axes).as_quat(), 1)
    stored = _Stored(box.centre.tolist(), box.size.tolist(), quaternion.tolist(), project.cameras_digest)
    write_json(path, asdict(stored))
