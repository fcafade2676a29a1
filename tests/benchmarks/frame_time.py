"""Print the seconds that it takes to render a splat file at 1280x720: python frame_time.py FILE DEVICE.

The baseline runs this too, so it uses only the documented Python interface.
"""

import sys
import timeit

import nvs

if __name__ == "__main__":
    scene = nvs.load(sys.argv[1], device=sys.argv[2])
    cameras = [
        nvs.Camera(1280, 720, 1280 * each.fx / each.width, 1280 * each.fy / each.width, 640, 360, each.pose)
        for each in list(scene.cameras.values())[:60]
    ]
    scene.render(cameras[0])
    print(timeit.timeit(lambda: [scene.render(camera).rgb.shape for camera in cameras], number=1) / len(cameras))
