"""Projects of generated scenes, written without `nvs process`, which needs packages that a GPU machine may lack."""

import numpy as np
from PIL import Image

from nvs.project.draft import open_draft
from nvs.project.views import View


def write_project(root, cameras, pictures, depth):
    """`pictures` are uint8 [H, W, 3 or 4]. The points come from the last one's `depth`. The views have times."""
    with open_draft(root, "generated", force=False) as draft:
        (draft.folder / "images").mkdir(parents=True, exist_ok=True)
        views = []
        for index, (camera, picture) in enumerate(zip(cameras, pictures, strict=True)):
            Image.fromarray(picture).save(path := draft.folder / f"images/{index}.png")
            views.append(View(path.name, camera, path, time=index))
        points = (camera.position + depth[..., None] * camera.directions(camera.pixel_centres()))[depth > 0]
        manifest = {"source_to_project": np.eye(4).tolist(), "has_alpha": picture.shape[2] == 4}
        draft.publish(views, points, np.full(points.shape, 128, np.uint8), manifest)
    return root


def write_scene_project(root, scene, cameras, has_alpha):
    def pixels(camera):
        picture = scene.picture(camera)
        picture[..., :3] /= picture[..., 3:].clip(1e-6)
        return np.rint(255 * picture[..., : 3 + has_alpha].clip(0, 1)).astype(np.uint8)

    return write_project(root, cameras, map(pixels, cameras), scene.surface(cameras[-1]).depth)
