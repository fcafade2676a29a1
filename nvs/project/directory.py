"""Opening a project directory."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nvs.project.views import View

FORMAT_VERSION = 1
DEFAULT_FOLDER = "nvs-project"


@dataclass(frozen=True, eq=False)
class Project:
    root: Path
    views: list[View]  # sorted by name
    source_to_project: np.ndarray  # [4, 4] float64, rigid; the identity for photos
    has_alpha: bool  # whether any picture marks empty space
    manifest: dict[str, Any]  # nvs.json

    @property
    def runs_folder(self) -> Path:
        return self.root / "runs"

    @property
    def renders_folder(self) -> Path:
        return self.root / "renders"

    @property
    def exports_folder(self) -> Path:
        return self.root / "exports"

    @cached_property
    def cameras_digest(self) -> str:
        """Changes whenever a view's name or camera does."""
        digest = hashlib.sha256()
        for view in self.views:
            camera = view.camera
            lens = [camera.width, camera.height, camera.fx, camera.fy, camera.cx, camera.cy]
            digest.update(view.name.encode() + np.append(camera.pose, lens).astype("<f8").tobytes())
        return digest.hexdigest()[:16]

    def read_points(self) -> tuple[np.ndarray, np.ndarray]:
        """The sparse points: positions [N, 3] float64 and colours [N, 3] uint8. N may be 0."""
        raise NotImplementedError


def locate_project(folder: str | Path | None) -> Path:
    """`folder` if given; else the current folder if it is a project; else ./nvs-project."""
    if folder is not None:
        return Path(folder)
    return Path() if Path("nvs.json").is_file() else Path(DEFAULT_FOLDER)


def open_project(folder: str | Path | None = None) -> Project:
    raise NotImplementedError
