"""`nvs.load` loads a trained model into memory, to be rendered from any camera."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nvs.api.look_at import finite_array
from nvs.arguments import check_count, check_number, coerce_arguments
from nvs.errors import NvsError, translate_oom
from nvs.formats.camera_path import MAX_SIDE
from nvs.geometry.camera import Camera
from nvs.geometry.poses import transform_poses
from nvs.models.base import Model, Viewpoint
from nvs.models.load import load_run
from nvs.project.runs import Run
from nvs.rendering.conditions import with_appearances, with_focus, with_times
from nvs.rendering.scene import LoadedScene, check_file_or_run


@dataclass(frozen=True, eq=False)
class Picture:
    rgb: NDArray[np.float32]  # [H, W, 3] sRGB from 0 to 1, over the background
    alpha: NDArray[np.float32]  # [H, W]
    depth: NDArray[np.float32] | None  # [H, W] the median, along the optical axis; 0 where there is no surface
    normal: NDArray[np.float32] | None  # [H, W, 3] unit, in the scene's frame; 0 where nothing was hit

    @property
    def pixels(self) -> NDArray[np.uint8]:
        """This is `rgb` as bytes, for saving."""
        return np.rint(255 * self.rgb).astype(np.uint8)


class Scene:
    """`nvs.load` returns this. Its frame has Z up, and for a run it is the project frame."""

    def __init__(
        self, model: Model, cameras: Mapping[str, Camera], from_source: np.ndarray, run: Run | None = None
    ) -> None:
        self.cameras = dict(cameras)  # by photo, as the run refined them; for a splat file, "0", "1" and so on
        self._model, self._from_source, self._run = model, from_source, run

    def from_source(self, camera: Camera) -> Camera:
        """Carry a camera here from a posed input's own coordinates, or from the splat file's."""
        if self._run is not None:
            self._run.project.check_source_frame()
        return camera.at(transform_poses(self._from_source, _checked(camera).pose))

    @translate_oom("render a smaller picture")
    @coerce_arguments(options=False)
    def render(
        self,
        camera: Camera,
        *,
        geometry: bool = False,
        background: tuple[float, float, float] | None = None,
        time: float | None = None,
        appearance: str | Sequence[str] | None = None,
        blend: float | None = None,
        focus: float | None = None,
        aperture: float | None = None,
    ) -> Picture:
        """Depth and normals come only with `geometry`. `background` is RGB from 0 to 1; by default the model's own.

        `time` is for a scene that moves. `appearance`, `blend`, `focus` and `aperture` are as for `nvs.render`.
        """
        if background is not None:
            red, green, blue = finite_array(
                background, (3,), "The background must be red, green and blue, from 0 to 1."
            )
            background = float(red), float(green), float(blue)
        viewpoints = with_times([Viewpoint(_checked(camera), background=background)], self._model, time)
        viewpoints = with_focus(viewpoints, self._model, focus, aperture)
        (viewpoint,) = with_appearances(viewpoints, self._run, self._model, appearance, blend)
        rendering = self._model.render(viewpoint, geometry=geometry)
        rgb, alpha = _to_numpy(rendering.color), _to_numpy(rendering.alpha)
        rgb.clip(0, 1, out=rgb)
        if rendering.geometry is None:
            return Picture(rgb, alpha, None, None)
        return Picture(rgb, alpha, _to_numpy(rendering.geometry.depth), _to_numpy(rendering.geometry.normal))


@coerce_arguments(options=False)
def load(
    file: str | Path | None = None,
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    up: str | None = None,
) -> Scene:
    """Open a project's run, by default its latest, or else a splat `file` whose axis `up` points up."""
    check_file_or_run(file, project, run, up)
    if file is not None:
        scene = LoadedScene.of_file(Path(file), device, up)
        cameras = {str(index): viewpoint.camera for index, viewpoint in enumerate(scene.viewpoints)}
        return Scene(scene.model, cameras, scene.from_source)
    opened, model = load_run(project, run, device)
    corrections = opened.corrections
    cameras = {view.name: corrections.refined(view).camera for view in opened.project.views}
    return Scene(model, cameras, opened.project.source_to_project, opened)


def _checked(camera: Camera) -> Camera:
    if not isinstance(camera, Camera):
        raise NvsError(f"A camera must be an nvs.Camera, not {type(camera).__name__}. Take one from `scene.cameras`.")
    for side in (camera.width, camera.height):
        check_count("Each side of a camera's picture", side, 1, MAX_SIDE)
    for focal in (camera.fx, camera.fy):
        check_number("A camera's focal length", focal, 1e-3, 1e9)
    finite_array((camera.cx, camera.cy), (2,), "A camera's cx and cy must be finite numbers.")
    message = "A camera's pose must be a [4, 4] camera-to-world matrix of a rotation and a shift, with OpenGL axes."
    pose = finite_array(camera.pose, (4, 4), message)
    rotation = pose[:3, :3]
    if np.abs(rotation.T @ rotation - np.eye(3)).max() > 1e-2 or np.linalg.det(rotation) < 0 or pose[3, :3].any():
        raise NvsError(message)
    fx, fy, cx, cy = map(float, (camera.fx, camera.fy, camera.cx, camera.cy))
    return Camera(int(camera.width), int(camera.height), fx, fy, cx, cy, pose)


def _to_numpy(values: Tensor) -> NDArray[np.float32]:
    """Copy [H, W], or [3, H, W] to [H, W, 3]. Each further copy would add a tenth to the time of rendering."""
    copy = torch.stack(values.unbind(), -1) if values.dim() == 3 else values.clone()
    return copy.float().nan_to_num_(0, 0, 0).cpu().numpy()
