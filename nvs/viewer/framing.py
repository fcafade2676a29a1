"""This module places visitors' cameras so that a photo, or what is kept, is whole in a window of any shape."""

from dataclasses import dataclass

import numpy as np
import viser

from nvs.geometry.camera import Camera
from nvs.geometry.framing import Subject, fitting_zoom, framing_distance, subject_centre, zoomed
from nvs.geometry.keyframes import Keyframe
from nvs.geometry.paths import look_at
from nvs.geometry.poses import rigid
from nvs.viewer.scene import ViewerScene

_FOV, _MAX_FOV = 40, 110  # in degrees: the most that a lone subject spans; and a window, from top to bottom


@dataclass(frozen=True, eq=False)
class OrbitCamera:
    camera: Camera  # All of its picture is to be in the window.
    distance: float | None = None  # to the point that a drag orbits; by default the scene's

    @classmethod
    def of_subject(cls, subject: Subject | None, photo: Camera) -> "OrbitCamera":
        """Turn and zoom from the `photo`'s place. Back away only from a lone subject, or a wall might be in the way."""
        if subject is None:
            return cls(photo)
        target = subject_centre(subject.points)
        camera = Keyframe(look_at(photo.position, target), _FOV).camera(1000, 1000)
        distance = float(np.linalg.norm(photo.position - target))
        if subject.is_alone:
            distance = max(distance, framing_distance(camera, subject.points, target))
            camera = camera.at(rigid(camera.pose[:3, :3], target - distance * camera.forward))
        zoom = fitting_zoom(camera, subject.points)
        return cls(zoomed(camera, zoom), distance) if zoom > 0 else cls(photo)

    def keyframe(self, aspect: float) -> Keyframe:
        """Return the view for a window with this ratio of width to height."""
        camera = self.camera
        tangent = max(camera.height / camera.fy, camera.width / camera.fx / aspect) / 2
        return Keyframe(camera.pose, min(2 * float(np.degrees(np.arctan(tangent))), _MAX_FOV))


class Framing:
    """viser's cameras have a vertical angle of view, so a narrow window needs a wider one."""

    def __init__(self, server: viser.ViserServer, info: ViewerScene) -> None:
        self._server, self._viser_frame = server, info.viser_frame
        self.overview = self._home = OrbitCamera(info.overview.camera(1000, 1000))
        self._starts_outside = False
        self._placed: dict[
            int, tuple[OrbitCamera, float]
        ] = {}  # each visitor's last, and the aspect that it was fitted to

    def start_from(self, home: OrbitCamera) -> None:
        """Set where a page begins when it is loaded or reset."""
        self._home = home
        self._viser_frame.move_camera(self._server.initial_camera, self._start.keyframe(np.inf), self._start.distance)

    def start_outside(self, outside: bool) -> None:
        """While this is on, a page begins at the overview instead."""
        self._starts_outside = outside
        self.start_from(self._home)

    @property
    def _start(self) -> OrbitCamera:
        return self.overview if self._starts_outside else self._home

    def move(self, client: viser.ClientHandle, orbit: OrbitCamera) -> None:
        self._placed[client.client_id] = orbit, (aspect := _aspect(client))
        self._viser_frame.move_camera(client.camera, orbit.keyframe(aspect), orbit.distance)

    def follow_windows(self) -> None:
        """Fit the angle of view to each window that is new or reshaped, unless its visitor has moved since."""
        for key, client in self._server.get_clients().items():
            orbit, fitted = self._placed.get(key, (self._start, np.inf))
            if (aspect := _aspect(client)) != fitted:
                self._placed[key] = orbit, aspect
                if np.allclose(client.camera.position, self._viser_frame.to_viser(orbit.camera.position), atol=1e-3):
                    client.camera.fov = float(np.radians(orbit.keyframe(aspect).fov))


def _aspect(client: viser.ClientHandle) -> float:
    width, height = client.camera.image_width, client.camera.image_height
    return width / height if min(width, height) >= 1 else np.inf
