"""What the viewer shows, apart from the model."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from nvs.geometry.camera import Camera
from nvs.geometry.focus import typical_depths
from nvs.geometry.keyframes import Keyframe
from nvs.geometry.paths import look_at, reframed
from nvs.project.directory import Project
from nvs.project.reference_poses import reference_poses
from nvs.project.runs import Run, views_to_train_on
from nvs.project.views import View
from nvs.viewer.space import Space

_MEASURED = 200  # cameras, at most, for the distance


@dataclass(frozen=True, eq=False)
class Exhibit:
    title: str
    cameras: list[Camera]  # from which the scene is known to look right
    distance: float  # from them to it
    references: dict[str, np.ndarray] = field(default_factory=dict)  # poses [4, 4] to save with a path
    project: Project | None = None  # None for a splat file, which has none of the rest either
    views: list[View] = field(default_factory=list)
    held_out: set[str] = field(default_factory=set)
    trained_on: list[str] = field(default_factory=list)  # in the model's order

    @classmethod
    def of_project(cls, project: Project, run: Run | None = None) -> "Exhibit":
        """With the cameras as the run refined them."""
        views = project.views if run is None else list(map(run.corrections.refined, project.views))
        cameras, title = [view.camera for view in views], project.root.resolve().name
        distance = float(np.median(typical_depths(cameras[:: len(cameras) // _MEASURED + 1], project.read_points()[0])))
        untrained = cls(title, cameras, distance, reference_poses(project), project, views)
        if run is None:
            return untrained
        trained_on = [view.name for view in views_to_train_on(project, run.config.held_out)]
        return replace(
            untrained, title=f"{title}: {run.name}", held_out=set(run.config.held_out), trained_on=trained_on
        )

    @cached_property
    def space(self) -> Space:
        aims = [camera.position + self.distance * camera.forward for camera in self.cameras]
        return Space(np.median(aims, axis=0), self.distance)

    @property
    def positions(self) -> np.ndarray:
        """[N, 3]"""
        return np.array([camera.position for camera in self.cameras])

    @property
    def overview(self) -> Keyframe:
        """From behind and above the first camera, far enough to show the others."""
        centre, (x, y, _) = self.space.centre, -self.cameras[0].forward
        radius, bearing = np.quantile(np.linalg.norm(self.positions - centre, axis=1), 0.9), np.arctan2(y, x)
        return Keyframe(look_at(centre + 2 * radius * np.array([np.cos(bearing), np.sin(bearing), 0.7]), centre), 50)


def standing_at(camera: Camera) -> Keyframe:
    """For a window that is wider than it is high, whichever way the photo was held."""
    return Keyframe.of(reframed(camera, 1280, 720))
