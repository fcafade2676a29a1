"""This module gives a project's run and a splat file one interface, for `render`, `view` and `load`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs.errors import NvsError
from nvs.geometry.focus import typical_depths
from nvs.kernels.devices import rendering_device
from nvs.models.base import Model, Viewpoint
from nvs.models.splats.io import open_splat_file
from nvs.project.reference_poses import FILE_PREFIX, photo_poses
from nvs.project.runs import Run
from nvs.rendering.channels import viewpoint_of
from nvs.rendering.depth import depth_percentile, render_coarse_depth


@dataclass(frozen=True, eq=False)
class LoadedScene:
    name: str
    model: Model
    viewpoints: list[Viewpoint]  # from which it is known to look right
    from_source: np.ndarray  # [4, 4] from a posed input's or the file's own coordinates
    references: dict[str, np.ndarray]  # poses [4, 4] by which a saved path finds its place in the scene
    run: Run | None = None
    known_distance: float | None = None
    from_nerfstudio: bool = False  # whether it is a splat file in the frame that nerfstudio trained in

    @classmethod
    def of_run(cls, run: Run, model: Model) -> "LoadedScene":
        viewpoints = list(map(viewpoint_of, run.training_views))
        return cls(run.name, model, viewpoints, run.project.source_to_project, photo_poses(run.project), run)

    @classmethod
    def of_file(cls, file: Path, device: str, up: str | None) -> "LoadedScene":
        scene = open_splat_file(file, rendering_device(device, "splats"), up)
        viewpoints, axes = list(map(Viewpoint, scene.cameras)), {FILE_PREFIX + scene.digest: scene.from_file}
        return cls(
            file.stem, scene.model, viewpoints, scene.from_file, axes, None, scene.distance, scene.from_nerfstudio
        )

    @property
    def poses(self) -> np.ndarray:
        """The viewpoints' camera-to-world matrices [N, 4, 4]."""
        return np.array([viewpoint.camera.pose for viewpoint in self.viewpoints])

    def distance(self) -> float:
        """Return the median depth of the scene from its viewpoints."""
        if not self.model.has_geometry:
            points = self.run.project.read_points()[0] if self.run else np.empty((0, 3))
            return float(np.median(typical_depths([each.camera for each in self.viewpoints], points)))
        distance = self.known_distance or depth_percentile(
            render_coarse_depth(self.model, self.viewpoints, faint=True), 50
        )
        if distance is None:
            raise NvsError(
                "The model shows no surface from the photos' cameras. Train for longer with `nvs train --time`."
            )
        return distance


def check_file_or_run(file: str | Path | None, project: str | Path | None, run: str | None, up: str | None) -> None:
    if file is None and up is not None:
        raise NvsError("--up is for a splat file. To stand a project up another way, use `nvs process --up`.")
    if file is not None and (project is not None or run is not None):
        raise NvsError("A splat file needs no project. Leave out --project and --run, or leave out the file.")
    if file is not None and Path(file).is_dir():
        raise NvsError(f"{file} is a folder, not a splat file. Name a project with --project.")
