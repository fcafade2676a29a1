"""This module photographs a generated scene, as a folder of photos or as a dataset with exact poses."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.formats.files import write_json
from nvs.formats.images.png import write_png
from nvs.geometry.camera import Camera
from nvs.resources import usable_cores
from nvs.synthetic.scene import GAMMA, SyntheticScene


@dataclass(frozen=True, eq=False)
class SyntheticCapture:
    scene: SyntheticScene  # Z is up
    cameras: Sequence[Camera]  # All share one lens.
    noise: float = 0.0  # the standard deviation of the sensor's noise, where 1 is white
    stops: float = 0.0  # Each photo's exposure is drawn evenly from this many stops either way.

    def photo(self, index: int) -> np.ndarray:
        """Return uint8 sRGB [H, W, 3]. The same index always gives the same noise and exposure."""
        color, generator = self.scene.picture(self.cameras[index])[..., :3], np.random.default_rng(index)
        color = color * 2 ** (generator.uniform(-self.stops, self.stops) / GAMMA)
        if self.noise:
            color += self.noise * generator.standard_normal(color.shape, np.float32)
        return np.rint(255 * color.clip(0, 1)).astype(np.uint8)

    def write_photos(self, folder: Path) -> dict[str, Camera]:
        """Write the photos into `folder`. Return the exact camera of each file, by its name."""
        count = len(self.cameras)
        names = [f"photo_{index:03}.png" for index in range(count)]
        with progress.task("Generating photos") as stage, ThreadPoolExecutor(min(usable_cores(), 4)) as pool:
            _ = self.scene.cube_maps  # They are baked once, before the threads ask for them.
            written = pool.map(lambda index: write_png(folder / names[index], self.photo(index)), range(count))
            for done, _photo in enumerate(written, 1):
                stage.update(done / count, f"{done}/{count}")
        return dict(zip(names, self.cameras, strict=True))

    def write_dataset(self, folder: Path) -> None:
        """Write images/ and transforms.json. It has no points, so `nvs process` triangulates them from features."""
        cameras, first = self.write_photos(folder / "images"), self.cameras[0]
        lens = {"w": first.width, "h": first.height, "fl_x": first.fx, "fl_y": first.fy, "cx": first.cx, "cy": first.cy}
        frames = [
            {"file_path": f"images/{name}", "transform_matrix": camera.pose.tolist()}
            for name, camera in cameras.items()
        ]
        write_json(folder / "transforms.json", {**lens, "up": [0, 0, 1], "frames": frames})
