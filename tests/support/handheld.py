"""A hand-held video of the demo scene, whose rolling shutter and motion blur come from temporal supersampling.

Every sample is an exact ray cast from where the camera was at its instant, so nothing here shares nvs's image model.
"""

from dataclasses import dataclass

import av
import numpy as np
from scipy.spatial.transform import Rotation

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.synthetic.scene import GAMMA
from nvs.synthetic.still_life import SUBJECT, still_life

FPS = 30
_SHAKE_HERTZ = np.array([[1.3, 2.9, 4.1], [1.7, 2.3, 4.7], [1.1, 3.1, 3.7]])  # about each of the camera's axes
_SHAKE_SPEED = np.radians([[18], [18], [9]])  # the peak of each of those sines, in a second
_R2 = np.array([0.7548776662466927, 0.5698402909980532])  # a low-discrepancy sequence, for the samples in a pixel


@dataclass(frozen=True)
class HandheldVideo:
    frames: int = 120
    size: tuple[int, int] = (480, 360)
    readout: float = 0.0  # seconds from the top row to the bottom one
    exposure: float = 0.0  # seconds
    samples: int = 8  # of each pixel
    degrees_a_second: float = 40

    def camera(self, seconds):
        """The camera walks round the plinth, and shakes."""
        azimuth = np.radians(self.degrees_a_second * seconds)
        elevation = np.radians(29 + 8 * np.sin(3 * azimuth))
        outward = np.array([np.sin(azimuth), -np.cos(azimuth), np.tan(elevation)]) * np.cos(elevation)
        pose, rates = look_at(SUBJECT + 2.45 * outward, SUBJECT), 2 * np.pi * _SHAKE_HERTZ
        shake = (_SHAKE_SPEED / rates * np.sin(rates * (seconds + 10))).sum(1)
        pose[:3, :3] = pose[:3, :3] @ Rotation.from_rotvec(shake).as_matrix()
        (width, height), focal = self.size, 1.05 * max(self.size)
        return Camera(width, height, focal, focal, width / 2, height / 2, pose)

    def picture(self, seconds):
        """Return uint8 [H, W, 3]. Each instant adds its light to the rows that are open, for as long as they are."""
        width, height = self.size
        step = self.exposure / self.samples
        middles = seconds + self.readout * ((np.arange(height) + 0.5) / height - 0.5)
        instants = (
            np.arange(middles[0] - self.exposure / 2, middles[-1] + self.exposure / 2 + step, step)
            if step
            else [seconds] * self.samples
        )
        light, total = np.zeros((height, width, 3), np.float32), np.zeros((height, 1, 1), np.float32)
        for index, instant in enumerate(instants):
            open_ = (
                ((self.exposure / 2 - np.abs(instant - middles)) / step + 0.5).clip(0, 1) if step else np.ones(height)
            )
            if len(rows := np.flatnonzero(open_)):
                right, down = (index % self.samples * _R2) % 1 - (np.arange(self.samples)[:, None] * _R2 % 1).mean(0)
                camera = self.camera(instant).cut((0, rows[0], width, rows[-1] + 1))
                camera = Camera(
                    width, len(rows), camera.fx, camera.fy, camera.cx + right, camera.cy + down, camera.pose
                )
                weights = open_[rows, None, None].astype(np.float32)
                light[rows] += weights * still_life().picture(camera, 1)[..., :3] ** GAMMA
                total[rows] += weights
        return np.rint(255 * (light / total) ** (1 / GAMMA)).astype(np.uint8)

    def write(self, path):
        with av.open(str(path), "w") as video:
            stream = video.add_stream("libx264", FPS, options={"crf": "12", "preset": "veryfast"})
            stream.width, stream.height = self.size
            for number in range(self.frames):
                video.mux(stream.encode(av.VideoFrame.from_ndarray(self.picture(number / FPS), "rgb24")))
            video.mux(stream.encode())
        return path


def frame_number(view):
    return int(view.name.removeprefix("frame_").partition(".")[0])
