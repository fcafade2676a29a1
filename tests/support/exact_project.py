"""Projects of generated scenes, written without `nvs process`, which needs packages that a GPU machine may lack."""

import numpy as np
from PIL import Image

from nvs.project.draft import open_draft
from nvs.project.views import View


def write_project(root, cameras, pictures, depth, bounds=None):
    """`pictures` are uint8 [H, W, 3 or 4]. The points come from the last one's `depth`. The views have times."""
    with open_draft(root, "generated", force=False) as draft:
        (draft.folder / "images").mkdir(parents=True, exist_ok=True)
        views = []
        for index, (camera, picture) in enumerate(zip(cameras, pictures, strict=True)):
            Image.fromarray(picture).save(path := draft.folder / f"images/{index}.png")
            views.append(View(path.name, camera, path, time=index, depth_bounds=bounds))
        points = (camera.position + depth[..., None] * camera.directions(camera.pixel_centres()))[depth > 0]
        manifest = {"source_to_project": np.eye(4).tolist(), "has_alpha": picture.shape[2] == 4}
        draft.publish(views, points, np.full(points.shape, 128, np.uint8), manifest)
    return root


def write_scene_project(root, scene, cameras, has_alpha):
    pictures = [_straight(scene.picture(camera))[..., : 3 + has_alpha] for camera in cameras]
    return write_project(root, cameras, pictures, scene.surface(cameras[-1]).depth)


def write_object_project(root, photographed):
    """The project states the near and far planes that the object's photos have in pretraining."""
    cameras, scene = photographed.cameras, photographed.scene
    pictures, depths = zip(*map(scene.render, cameras), strict=True)
    return write_project(root, cameras, map(_straight, pictures), depths[-1], photographed.image(0).bounds)


def _straight(premultiplied):
    alpha = premultiplied[..., 3:]
    return np.rint(255 * np.dstack([premultiplied[..., :3] / alpha.clip(1e-6), alpha]).clip(0, 1)).astype(np.uint8)
