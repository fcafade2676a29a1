"""This module chooses the subject that an orbit keeps whole: what is kept, or in a whole scene its main object."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nvs.geometry.box import OrientedBox
from nvs.geometry.framing import Subject, is_room
from nvs.geometry.scene_object import SceneObject
from nvs.geometry.selection import Selection
from nvs.geometry.view_selection import evenly_spaced
from nvs.meshing.objects.finding import list_objects
from nvs.models.base import Model, Viewpoint
from nvs.project.views import View
from nvs.rendering.scene import LoadedScene
from nvs.rendering.subject import subject_points

_MAX_COVER = 0.6  # the mean alpha below which a splat file is taken for a lone subject
_COVER_VIEWS, _COVER_SIDE = 8, 32


def choose_subject(scene: LoadedScene, shown: Model, kept: Selection, found: SceneObject | None) -> Subject | None:
    """`shown` is the scene's model, restricted to what is `kept`, or to the object if one was `found`."""
    if not shown.has_geometry:
        return None
    if found is not None:
        points = subject_points(shown, scene.viewpoints, Selection(found.bound))
        return Subject(found.box.corners() if points is None else points, True, found.to_frame)
    is_bounded = scene.run.project.has_alpha if scene.run else _cover(shown, scene.viewpoints) < _MAX_COVER
    if (is_bounded or kept.box is not None) and (points := subject_points(shown, scene.viewpoints, kept)) is not None:
        bound = OrientedBox.between(points.min(0), points.max(0))
        if not is_room(bound, scene.poses[:, :3, 3]):
            return Subject(points, True)
    views = [View(str(index), each.camera, Path(), time=each.time) for index, each in enumerate(scene.viewpoints)]
    if not (objects := list_objects(shown, views, has_alpha=False)):
        return None
    points = subject_points(shown, scene.viewpoints, Selection(objects[0].bound, volume=objects[0]))
    return None if points is None else Subject(points, False)


def _cover(model: Model, viewpoints: Sequence[Viewpoint]) -> float:
    cameras = [viewpoints[index].camera.fitted(_COVER_SIDE) for index in evenly_spaced(len(viewpoints), _COVER_VIEWS)]
    return float(np.mean([model.render(Viewpoint(camera)).alpha.mean().item() for camera in cameras]))
