"""A small real project of the generated scene, with exact cameras, made without pose estimation."""

import json

import numpy as np
from PIL import Image

from nvs.api.process import process
from nvs.synthetic.still_life import photo_cameras, still_life


def small_project(folder, *, alpha, count=16, size=(96, 72)):
    """It has no sparse points. Returns its root."""
    scene, frames = still_life(backdrop=not alpha), []
    (folder / "source").mkdir(parents=True)
    for index, camera in enumerate(photo_cameras(count, size)):
        picture = scene.picture(camera, samples=3)
        picture[..., :3] /= np.maximum(picture[..., 3:], 1e-6)
        pixels = np.rint(255 * picture[..., : 4 if alpha else 3]).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"source/{index:02}.png")
        lens = {"w": camera.width, "h": camera.height, "fl_x": camera.fx, "fl_y": camera.fy}
        lens |= {"cx": camera.cx, "cy": camera.cy}
        frames.append({"file_path": f"{index:02}.png", "transform_matrix": camera.pose.tolist(), **lens})
    (folder / "source/transforms.json").write_text(json.dumps({"frames": frames}))
    process(folder / "source", project=folder / "project")
    return folder / "project"
