"""`--sources` picks the only photos that a run uses, by their number or their names."""

from collections.abc import Sequence

import numpy as np

from nvs.errors import NvsError
from nvs.geometry.focus import typical_depths
from nvs.geometry.paths import central_pose, farthest_point_sample
from nvs.project.directory import Project
from nvs.project.runs import views_to_train_on
from nvs.project.views import view_named


def choose_sources(project: Project, held_out: list[str], wanted: int | Sequence[str]) -> list[str]:
    """Return their names, in the project's order. A number takes the most varied photos, or the central one."""
    views = views_to_train_on(project, held_out)
    if not isinstance(wanted, int):
        named = {view_named(project.views, name) for name in wanted}
        for view in named.difference(views):
            raise NvsError(f"{view.name} is held out for scoring, so it cannot be one of the --sources.")
        return [view.name for view in views if view in named]
    if wanted > len(views):
        raise NvsError(f"--sources {wanted} asks for more than the {len(views)} photos that are not held out.")
    cameras = [view.camera for view in views]
    poses, depth = (
        np.array([each.pose for each in cameras]),
        np.median(typical_depths(cameras, project.read_points()[0])),
    )
    if wanted == 1:
        return [views[int((poses == central_pose(poses, depth)).all((1, 2)).argmax())].name]
    return [views[index].name for index in farthest_point_sample(poses, depth, wanted)]
