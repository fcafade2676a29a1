"""This module finds a project directory, checks it, and opens it as a `Project`."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nvs.errors import NvsError
from nvs.formats.cameras.transforms import Frame, read_transforms
from nvs.formats.files import json_array
from nvs.formats.names import natural_order
from nvs.formats.ply import read_points
from nvs.geometry.camera import Camera
from nvs.project.draft import finish_abandoned_move, is_moving
from nvs.project.layout import MANIFEST, POINTS, TRANSFORMS, path_within, read_manifest
from nvs.project.views import View

DEFAULT_FOLDER = "nvs-project"


@dataclass(frozen=True, eq=False)
class Project:
    root: Path
    views: list[View]  # by name, with 2 before 10
    source_to_project: np.ndarray  # [4, 4] float64, rigid; the identity for photos
    has_alpha: bool  # whether any picture marks empty space
    manifest: dict[str, Any]  # nvs.json

    @property
    def runs_folder(self) -> Path:
        return self.own_path("runs")

    @property
    def renders_folder(self) -> Path:
        return self.own_path("renders")

    @property
    def exports_folder(self) -> Path:
        return self.own_path("exports")

    def own_path(self, relative: str) -> Path:
        """Return a path to write to. The project may have come from anyone, so a link out of it is refused."""
        try:
            path_within(self.root, relative)
        except ValueError as error:
            raise NvsError(
                f"{self.root / relative} leads out of the project through a link. Remove the link."
            ) from error
        return self.root / relative

    @property
    def has_poses(self) -> bool:
        """If this is false, all the cameras have one pose, and a run must estimate the true ones."""
        return self.manifest.get("has_poses") is not False

    @property
    def in_metres(self) -> bool:
        """This is true if GPS gave the scale. The axes are then east, north and up."""
        return self.manifest.get("in_metres") is True or self.gps_origin is not None

    @property
    def gps_origin(self) -> dict[str, float | None] | None:
        """Return the origin's latitude, longitude and altitude, if the project was made to store them."""
        stated = self.manifest.get("gps_origin")
        if stated is None:
            return None
        origin = {
            key: stated.get(key) if isinstance(stated, dict) else "" for key in ("latitude", "longitude", "altitude")
        }
        if not all(value is None or (isinstance(value, int | float) and abs(value) < 1e7) for value in origin.values()):
            raise _damaged(self.root, f'{MANIFEST} has no valid "gps_origin"')
        return {key: None if value is None else float(value) for key, value in origin.items()}

    @property
    def readout(self) -> np.ndarray:
        """Return the readout [2] of a video's rolling shutter (see nvs.geometry.shutter), or zeros."""
        if (readout := json_array(self.manifest.get("readout", [0, 0]), [(2,)], 1e3)) is None:
            raise _damaged(self.root, f'{MANIFEST} has no valid "readout"')
        return readout

    @property
    def shares_place(self) -> bool:
        """This is true after `process --gps`. Version 0.1.0 stored the place unasked, and wrote no "in_metres"."""
        return self.gps_origin is not None and "in_metres" in self.manifest

    @property
    def has_map_source(self) -> bool:
        """This is true if the source's poses are in a map grid, or are earth-centred."""
        return "omits_offset" in self.manifest

    @property
    def omits_offset(self) -> bool:
        """This is true if `source_to_project` lacks its translation, which would have given the place on Earth away."""
        return self.manifest.get("omits_offset") is True

    def check_source_frame(self) -> None:
        if self.omits_offset:
            raise NvsError(
                "The project does not store the offset of its source's map coordinates. Add it with "
                "`nvs process SOURCE --gps`."
            )

    @cached_property
    def cameras_digest(self) -> str:
        """This hash changes whenever a view's name or camera does."""
        digest = hashlib.sha256()
        for view in self.views:
            camera = view.camera
            lens = [camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy]
            digest.update(view.name.encode() + np.append(camera.pose, lens).astype("<f8").tobytes())
        return digest.hexdigest()[:16]

    @property
    def source_digest(self) -> str:
        """This hash changes whenever the project is made again from other pictures, masks or poses."""
        source = self.manifest.get("source")
        return str(source.get("digest")) if isinstance(source, dict) else ""

    def read_points(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the sparse points' positions [N, 3] float64 and colours [N, 3] uint8. N may be 0."""
        try:
            return read_points(path_within(self.root, POINTS))
        except (NvsError, ValueError) as error:
            raise _damaged(self.root, f"{POINTS} is missing or cannot be read") from error


def locate_project(folder: str | Path | None) -> Path:
    """Return `folder` if it is given, the current folder if that is a project, and otherwise ./nvs-project."""
    if folder is not None:
        return Path(folder)
    return Path() if Path(MANIFEST).is_file() else Path(DEFAULT_FOLDER)


def open_project(folder: str | Path | None = None) -> Project:
    """Read and check the project that `locate_project` names. Its pictures are read later, view by view."""
    root = locate_project(folder)
    if not (root / MANIFEST).is_file():
        raise NvsError(
            f"There is no project in {root}. Make one with `nvs process PHOTOS`, or name its folder with --project."
        )
    if is_moving(root):
        finish_abandoned_move(root)
    manifest = read_manifest(root)
    if manifest is None:
        raise _damaged(root, f"{MANIFEST} cannot be read")
    if manifest.get("unfinished"):
        raise NvsError(f"The project {root} is only half written. Run `nvs process` again.")
    try:
        frames = read_transforms(path_within(root, TRANSFORMS)).frames
    except (NvsError, ValueError) as error:
        raise _damaged(root, f"{TRANSFORMS} is missing or not valid") from error
    try:
        views = sorted((_view(root, frame) for frame in frames), key=lambda view: natural_order(view.name))
        if not views or len({PurePosixPath(view.name).with_suffix("") for view in views}) < len(views):
            raise ValueError(f"{TRANSFORMS} lists no pictures, or lists one twice")
        if (source_to_project := json_array(manifest.get("source_to_project"), [(4, 4)], 1e300)) is None:
            raise ValueError(f'{MANIFEST} has no valid "source_to_project"')
        if not isinstance(has_alpha := manifest.get("has_alpha"), bool):
            raise ValueError(f'{MANIFEST} has no valid "has_alpha"')
    except ValueError as error:
        raise _damaged(root, str(error)) from error
    return Project(root, views, source_to_project, has_alpha, manifest)


def _view(root: Path, frame: Frame) -> View:
    picture_path = path_within(root, frame.file_path, listed=True)
    mask_path, depth_path = (
        None if name is None else path_within(root, name, listed=True) for name in (frame.mask_path, frame.depth_path)
    )
    for path in filter(None, (picture_path, mask_path, depth_path)):
        if not path.is_file():
            raise ValueError(f"{path.relative_to(root).as_posix()} is missing")
    lens = frame.lens(0, 0)
    if not (frame.file_path.startswith("images/") and lens.is_pinhole and lens.is_plausible):
        raise ValueError(f"{frame.file_path} is not a picture in images/ with a pinhole camera of known size")
    camera = Camera(lens.width, lens.height, lens.fx, lens.fy, lens.cx, lens.cy, frame.pose)
    name = frame.file_path.removeprefix("images/")
    stated = frame.split, frame.time, frame.depth_bounds, frame.panorama
    return View(name, camera, picture_path, mask_path, *stated, depth_path, frame.velocity, frame.exposure_value)


def _damaged(root: Path, cause: str) -> NvsError:
    return NvsError(f"The project {root} is damaged: {cause}. Restore it, or run `nvs process` again with --force.")
