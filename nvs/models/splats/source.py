"""A `SplatSource` is what an export starts from: a run's or a file's splats, with Z up and their cameras."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from nvs.errors import NvsError
from nvs.formats.splats.arrays import SplatArrays
from nvs.formats.splats.metadata import MAX_CAMERAS, RenderSetup
from nvs.geometry.box import OrientedBox
from nvs.geometry.camera import Camera
from nvs.geometry.framing import frame_subject, is_room
from nvs.geometry.gravity import fibonacci_sphere
from nvs.geometry.paths import farthest_point_sample, look_at, typical_camera
from nvs.geometry.poses import rigid, transform_points
from nvs.geometry.selection import Selection
from nvs.models.splats.antialiasing import DilatedSplats
from nvs.models.splats.io import model_to_splats, open_splat_file
from nvs.models.splats.model import SplatModel
from nvs.models.splats.sky_dome import SkyDome
from nvs.project.export_frames import file_units
from nvs.project.runs import Run

_VIEWS_PER_CAMERA = 6
# A file's few cameras are each turned about the subject, by up to so many radians about each axis. A ring is turned
# further than the photos' cameras, since it only looks down, and people also look from below and from straight above.
_PHOTO_SPREAD, _RING_SPREAD = 0.2, 0.6
_OUTSIDE_VIEWS, _OUTLINE_DIRECTIONS = 24, 128
_MAX_DISTANCE = 100  # times its own size from the origin; beyond it, a scene needs an offset to keep its detail


@dataclass(frozen=True, eq=False)
class SplatSource:
    name: str
    splats: SplatArrays  # as trained, with no anti-aliasing baked in
    setup: RenderSetup  # in the splats' own frame
    views: list[Camera]  # from which the scene is known to look right
    distance: float  # from the first camera to what it sees
    to_source: np.ndarray  # [4, 4] rigid, to a posed input's or the file's own coordinates
    offset: np.ndarray  # [3] to subtract from those; it comes from the whole scene, so that all its crops line up
    units: float  # the factor from these lengths to an export's
    keeps_units: bool  # whether those mean something, so that no format may rescale them
    has_cameras: bool = True  # if not, nvs has made them up, and an export does not state them
    antialiased: bool = True

    @classmethod
    def of_run(cls, run: Run, model: SplatModel, frame: str) -> "SplatSource":
        splats, views = model_to_splats(model), [view.camera for view in run.training_views]
        if not len(splats):
            raise NvsError(f"The run '{run.name}' has no splat that can be seen. Train again with `nvs train`.")
        scene = without_sky(splats, model.sky)
        cameras, distance = _sample_cameras(views, scene)
        setup = RenderSetup(np.eye(4), cameras, model.background, model.near, 0.0, sky=model.sky)
        to_source, (units, metres) = np.linalg.inv(run.project.source_to_project), file_units(run.project, frame)
        keeps_units = frame == "source" or metres is not None
        return cls(run.name, splats, setup, views, distance, to_source, _offset(scene, to_source), units, keeps_units)

    @classmethod
    def of_file(cls, path: Path, up: str | None) -> "SplatSource":
        scene = open_splat_file(path, torch.device("cpu"), up)
        model = SplatModel.from_tensors(scene.model.tensors())
        setup = RenderSetup(np.eye(4), scene.cameras, model.background, model.near, 0.0, sky=model.sky)
        to_file = np.linalg.inv(scene.from_file)
        units = float(np.cbrt(np.linalg.det(to_file)))
        to_source = rigid(to_file[:3, :3] / units, to_file[:3, 3] / units)
        splats = model_to_splats(model).without_empty_degrees()
        return cls(
            path.stem,
            splats,
            replace(setup, is_cropped=scene.setup is not None and scene.setup.is_cropped),
            _spread(scene.cameras, scene.distance, _RING_SPREAD if scene.setup is None else _PHOTO_SPREAD),
            scene.distance,
            to_source,
            _offset(without_sky(splats, model.sky), to_source),
            1.0 if np.isclose(units, 1, rtol=1e-9) else units,
            keeps_units=True,
            has_cameras=scene.setup is not None,
            antialiased=not isinstance(scene.model, DilatedSplats),
        )

    def restricted_to(self, selection: Selection) -> "SplatSource":
        splats = self.splats[selection.contains(self.splats.positions)] if selection else self.splats
        if not len(splats):
            cause = "No splat lies in the box" if not selection.erased else "Every splat is erased or outside the box"
            raise NvsError(f"{cause}. To export everything, give --no-crop and no --bounds.")
        is_cropped = self.setup.is_cropped or selection.box is not None
        return replace(self, splats=splats, setup=replace(self.setup, is_cropped=is_cropped))

    def as_object(self, alone: SplatModel, to_frame: np.ndarray) -> "SplatSource":
        """Put an isolated object in the scene's place. It and the cameras move by the rigid [4, 4] `to_frame`."""
        if not len(splats := model_to_splats(alone)):
            raise NvsError("The object has no splat that can be seen. Choose another in `nvs view`.")
        stated, views = (
            [each.at(to_frame @ each.pose) for each in group] for group in (self.setup.cameras, self.views)
        )
        return replace(
            self,
            splats=splats.transformed(to_frame),
            setup=replace(self.setup, cameras=stated, background=alone.background, sky=None, is_cropped=True),
            views=views,
            to_source=self.to_source @ np.linalg.inv(to_frame),
        )

    def outline(self) -> np.ndarray | None:
        """Return points [K, 3] of the convex hull of a cropped scene, to frame it by.

        Return None for a whole scene, and for a crop with most cameras in it, such as a room, which is seen from there.
        """
        if not self.setup.is_cropped:
            return None
        positions, margin = self.splats.positions, 2 * np.exp(np.median(self.splats.log_scales.max(1)))
        bound = OrientedBox.between(positions.min(0), positions.max(0))
        if is_room(bound, np.array([camera.position for camera in self.setup.cameras])):
            return None
        return np.array(
            [positions[(positions @ way).argmax()] + margin * way for way in fibonacci_sphere(_OUTLINE_DIRECTIONS)]
        )

    def pruning_views(self) -> tuple[list[Camera], float]:
        """Return the cameras from which a pruned scene should look the same, and their near plane.

        People look at a cropped scene from all sides, so that gets views of its top and underside too.
        """
        if (outline := self.outline()) is None:
            return self.views, self.setup.near
        turned = [self.setup.cameras[0].at(look_at(way, np.zeros(3))) for way in fibonacci_sphere(_OUTSIDE_VIEWS)]
        return self.views + [frame_subject(camera, outline)[0] for camera in turned], near_plane(self.setup, outline)


def near_plane(setup: RenderSetup, outline: np.ndarray) -> float:
    """A camera that frames a small part of the scene stands nearer than any photo's did."""
    return min(setup.near, 0.05 * float(np.ptp(outline, axis=0).max()))


def without_sky(splats: SplatArrays, sky: tuple[float, ...] | None) -> SplatArrays:
    """Return all the splats if there is nothing but sky."""
    return (
        splats if sky is None else splats[~SkyDome(*sky).contains(torch.from_numpy(splats.positions)).numpy()] or splats
    )


def _sample_cameras(cameras: list[Camera], splats: SplatArrays) -> tuple[list[Camera], float]:
    """Choose a few well-spread cameras, starting with the first. Also return that one's distance to what it sees."""
    middle = replace(cameras[0], fx=3 * cameras[0].fx, fy=3 * cameras[0].fy)
    seen = middle.sees(splats.positions)
    distance = float(np.median(np.linalg.norm(splats.positions[seen | ~seen.any()] - middle.position, axis=1)))
    chosen = farthest_point_sample(np.array([camera.pose for camera in cameras]), distance, MAX_CAMERAS)
    return [typical_camera(cameras).at(cameras[index].pose) for index in chosen], distance


def _spread(cameras: list[Camera], distance: float, angle: float) -> list[Camera]:
    """Add views near the given ones, since splats that are tuned to a few pictures look wrong between them."""
    random, views = np.random.default_rng(0), list(cameras)
    for camera in cameras * (_VIEWS_PER_CAMERA - 1):
        turn = Rotation.from_rotvec(random.uniform(-angle, angle, 3)).as_matrix()
        pivot = camera.position + distance * camera.forward
        views.append(camera.at(rigid(turn, pivot - turn @ pivot) @ camera.pose))
    return views


def _offset(splats: SplatArrays, to_source: np.ndarray) -> np.ndarray:
    """Return a round point [3] near the splats if the source's are map coordinates, and otherwise the origin."""
    positions = transform_points(to_source, splats.positions)
    centre = np.median(positions, axis=0)
    size = np.median(np.linalg.norm(positions - centre, axis=1)) or 1.0
    if np.abs(centre).max() < _MAX_DISTANCE * size:
        return np.zeros(3)
    return centre.round(-int(np.floor(np.log10(size)))) + 0.0
