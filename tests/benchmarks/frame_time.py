"""Print the seconds that it takes to render a splat file or a project at 1280x720: frame_time.py PATH DEVICE.

The baseline runs this too, so it uses only the documented Python interface.
"""

import sys
import timeit
from pathlib import Path

import nvs

if __name__ == "__main__":
    path, device = Path(sys.argv[1]), sys.argv[2]
    scene = nvs.load(project=path, device=device) if path.is_dir() else nvs.load(path, device=device)
    cameras = [
        nvs.Camera(1280, 720, 1280 * each.fx / each.width, 1280 * each.fy / each.width, 640, 360, each.pose)
        for each in list(scene.cameras.values())[:60]
    ]
    scene.render(cameras[0])
    print(timeit.timeit(lambda: [scene.render(camera).rgb.shape for camera in cameras], number=1) / len(cameras))
