"""This module reads and writes crop.json, the oriented box that a project's exports are cropped to."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.files import free_path, json_array, read_json, write_json
from nvs.formats.typed_json import dataclass_from_json
from nvs.geometry.box import OrientedBox
from nvs.project.directory import Project
from nvs.project.outputs import OutputExistsError, Outputs
from nvs.project.reference_poses import frame_change, photo_poses, reference_poses

CROP = "crop.json"
MAX_COORDINATE = 1e10  # this exceeds any map coordinate, and is far from overflowing in an export


@dataclass(frozen=True)
class _CropJson:
    centre: tuple[float, float, float]
    size: tuple[float, float, float]
    quaternion: tuple[float, float, float, float] = (1, 0, 0, 0)  # w, x, y, z
    cameras_digest: str | None = None  # if the cameras change, the frame may change too
    reference_poses: dict[str, list[float]] = field(default_factory=dict)  # these carry the box into the new frame

    def __post_init__(self) -> None:
        if max(map(abs, (*self.centre, *self.size))) > MAX_COORDINATE:
            raise TypeError(f'"centre" and "size" must be at most {MAX_COORDINATE:g}')
        if min(self.size) <= 0 or not 1e-6 < max(map(abs, self.quaternion)) < 1e6:
            raise TypeError('"size" must be above 0, and "quaternion" a rotation')
        if any(json_array(pose, [(16,)], 1e15) is None for pose in self.reference_poses.values()):
            raise TypeError('each of the "reference_poses" must be 16 numbers')


def read_crop(project: Project) -> OrientedBox | None:
    """Return the box in the project's present frame, or None if there is none or it cannot be placed there."""
    path = project.root / CROP
    if not path.exists():
        return None
    try:
        stored = dataclass_from_json(_CropJson, read_json(path))
    except TypeError as error:
        raise NvsError(f"{path} does not hold a box: {error}. Correct it, or delete it.") from error
    axes = Rotation.from_quat(np.roll(stored.quaternion, -1)).as_matrix()
    box = OrientedBox(np.array(stored.centre, float), np.array(stored.size, float), axes)
    if stored.cameras_digest in (None, project.cameras_digest):
        return box
    references = {name: np.array(pose, float).reshape(4, 4) for name, pose in stored.reference_poses.items()}
    if (change := frame_change(references, photo_poses(project))) is None:
        progress.note(f"{path} is not used: it was made before the project's cameras changed.")
        return None
    scale = np.cbrt(np.linalg.det(change[:3, :3]))
    moved = box.transformed(change)
    return OrientedBox(moved.centre, scale * box.size, moved.axes / scale)


def write_crop(project: Project, box: OrientedBox | None) -> None:
    """Save the box, or remove it for None. Raise OutputExistsError if the existing file is not as nvs wrote it."""
    path = project.own_path(CROP)
    outputs = Outputs(project.root, [path], project.root)
    outputs.check()
    if box is None:
        path.unlink(missing_ok=True)
        return
    quaternion = np.roll(Rotation.from_matrix(box.axes).as_quat(), 1)
    references = {name: pose.ravel().tolist() for name, pose in reference_poses(project).items()}
    stored = _CropJson(box.centre.tolist(), box.size.tolist(), quaternion.tolist(), project.cameras_digest, references)
    with outputs.staging() as staged:
        write_json(staged / CROP, asdict(stored))


class CropFile:
    """This tracks crop.json for a viewer, while a text editor, another viewer or `nvs process` may change it."""

    def __init__(self, project: Project) -> None:
        self._project, self._path = project, project.root / CROP
        self._seen: bytes | None = None  # the content that was last read or written
        self._is_unusable = False  # whether that content is damaged, or is a box for other photos

    def has_changed(self) -> bool:
        """Tell whether somebody else has written or removed it since it was last read or written here."""
        return self._content() != self._seen

    def read(self) -> OrientedBox | None:
        self._seen = self._content()
        self._is_unusable = self._seen is not None
        if (box := read_crop(self._project)) is not None:
            self._is_unusable = False
        return box

    def write(self, box: OrientedBox | None) -> Path | None:
        """Save the box, or remove it for None.

        A file that is not as nvs wrote it, or that gave no box, is renamed first, and its new path is returned.
        """
        if not self._is_unusable:
            with suppress(OutputExistsError):
                self._write(box)
                return None
        kept = self._path.rename(free_path(self._project.root, "crop-kept", ".json"))
        try:
            self._write(box)
        except BaseException:
            kept.rename(self._path)
            raise
        return kept

    def _write(self, box: OrientedBox | None) -> None:
        write_crop(self._project, box)
        self._seen, self._is_unusable = self._content(), False

    def _content(self) -> bytes | None:
        return self._path.read_bytes() if self._path.is_file() else None
