"""A run whose model is the generated scene itself, with photos of it on disk."""

import numpy as np
from PIL import Image

from nvs.formats.names import natural_order
from nvs.formats.ply import write_points
from nvs.project.directory import Project
from nvs.project.runs import RunConfig, create_run
from nvs.project.views import View
from nvs.synthetic.still_life import photo_cameras


def exact_views(model, folder, count=12, size=(64, 48)):
    """Views all round an ExactModel, named ring/0.png and so on. Their pictures are not written."""
    cameras = [model.placed(camera) for camera in photo_cameras(count, size)]
    return [View(f"ring/{i}.png", camera, folder / f"images/ring/{i}.png") for i, camera in enumerate(cameras)]


def exact_run(model, root, views, held_out=(), source_to_project=None):
    """Photograph the model, with alpha, from each view, and start a run called "exact"."""
    for view in views:
        picture = model.scene.picture(view.camera, samples=3)
        picture[..., :3] /= np.maximum(picture[..., 3:], 1e-6)
        view.picture_path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rint(255 * picture).astype(np.uint8)).save(view.picture_path, "PNG")
    write_points(root / "points.ply", np.zeros((0, 3)), np.zeros((0, 3), np.uint8))
    views = sorted(views, key=lambda view: natural_order(view.name))
    project = Project(root, views, np.eye(4) if source_to_project is None else source_to_project, True, {})
    digests = project.cameras_digest, project.source_digest
    config = RunConfig("exact", {}, 0, None, 0, list(held_out), None, *digests, "2000-01-01T00:00:00", False, False)
    return create_run(project, "exact", config)


def serve(monkeypatch, module, run, model):
    """Have a module of nvs.api load this run and model."""
    monkeypatch.setattr(f"nvs.api.{module}.load_run", lambda *_: (run, model))
