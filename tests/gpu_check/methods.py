"""Each method on a real GPU, at the size that it gets by default, on a tiny generated scene."""

import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import nvs
from nvs.models.registry import METHODS
from nvs.project.draft import open_draft
from nvs.project.views import View
from nvs.synthetic.still_life import photo_cameras, still_life
from tests.support.scenes import cards, facing_cameras

_STEPS = 60
_ALIKE = 0.3  # dB; an MLP's products may be bfloat16 on one device and float32 on the other


def _write_project(root, scene, cameras, has_alpha):
    """`nvs process` would need packages that a GPU machine may lack. The views have times, for d-nerf."""
    with open_draft(root, "generated", force=False) as draft:
        (draft.folder / "images").mkdir(parents=True, exist_ok=True)
        views = []
        for index, camera in enumerate(cameras):
            picture, path = scene.picture(camera), draft.folder / f"images/{index}.png"
            picture[..., :3] /= picture[..., 3:].clip(1e-6)
            Image.fromarray(np.rint(255 * picture[..., : 3 + has_alpha].clip(0, 1)).astype(np.uint8)).save(path)
            views.append(View(path.name, camera, path, time=index))
        depth = scene.surface(camera).depth
        points = (camera.position + depth[..., None] * camera.directions(camera.pixel_centres()))[depth > 0]
        manifest = {"source_to_project": np.eye(4).tolist(), "has_alpha": has_alpha}
        draft.publish(views, points, np.full(points.shape, 128, np.uint8), manifest)
    return root


def check_method(device, name):
    with tempfile.TemporaryDirectory() as folder:
        if name == "mpi":  # which needs photos that face one way
            project = _write_project(Path(folder, "project"), cards(0.05), facing_cameras(9, 32), False)
        else:
            project = _write_project(
                Path(folder, "project"), still_life(backdrop=False), photo_cameras(8, (32, 24)), True
            )

        def score(steps):
            run = nvs.train(project=project, method=name, steps=steps, device=str(device))
            return run, nvs.eval(project=project, device=str(device)).psnr

        untrained = score(0)[1] if METHODS[name].traits.takes_steps else 0
        run, psnr = score(_STEPS)
        on_cpu = nvs.eval(project=project, device="cpu").psnr
        print(f"  {run.steps} steps in {run.seconds:.1f} s, {psnr:.2f} dB; drawn by the CPU, {on_cpu:.2f} dB")
        assert psnr > untrained + 0.5, f"it has not learned: it began at {untrained:.2f} dB"
        assert abs(psnr - on_cpu) < _ALIKE, "the CPU draws this differently"
        nvs.render(project=project, frames=1, channel="normal", output=Path(folder, "frames"), device=str(device))
