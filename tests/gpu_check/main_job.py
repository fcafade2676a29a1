"""Training, scoring, rendering and meshing on a real GPU, on a copy of a project."""

import shutil
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

import nvs
from tests.gpu_check.measuring import Sizes

# In dB. A field draws other pixels on each device, so its two runs are only alike by chance.
_ALIKE = {"splat": 0.7, "field": 1.5}
_RAYS = 2048  # Left to itself, a GPU takes more than the CPU does.


def run_the_main_job(device, root, sizes, method):
    with tempfile.TemporaryDirectory() as folder:
        results = {root / name for name in ("runs", "renders", "exports")}
        copy = shutil.copytree(
            root,
            Path(folder, "project"),
            ignore=lambda at, names: [name for name in names if Path(at, name) in results],
        )

        def train(on, **options):
            run = nvs.train(project=copy, method=method, holdout=8, device=on, **options)
            psnr = nvs.eval(project=copy, run=run.run, device=str(device)).psnr
            print(f"  {run.device}: {run.steps:,} steps in {run.seconds:.1f} s, {run.counts}, {psnr:.2f} dB held out")
            return run.run, psnr

        same = {"steps": sizes.steps, "settings": {"num_rays": _RAYS} if method == "field" else None}
        (_, on_cpu), (_, short) = train("cpu", **same), train(str(device), **same)
        assert abs(short - on_cpu) < _ALIKE[method], "the same training scores differently on the CPU"
        run, psnr = train(str(device), time=sizes.seconds)
        assert psnr > short or sizes.seconds < Sizes.seconds, "more training gave no better pictures"

        def draw(on, channel):
            output = Path(tempfile.mkdtemp(dir=folder), channel)
            # An orbit is framed by the model's depth, so rounding could move its cameras.
            shot = {"path": "interpolate", "frames": 2, "size": sizes.picture, "channel": channel}
            nvs.render(project=copy, run=run, device=on, output=output, **shot)
            return np.array([np.asarray(Image.open(path)) for path in sorted(output.glob("*.png"))], float)

        pictures = {channel: draw(str(device), channel) for channel in ("rgb", "depth", "normal", "alpha")}
        assert all(len(frames) == 2 for frames in pictures.values()), "pictures are missing"
        assert np.abs(draw("cpu", "rgb") - pictures["rgb"]).mean() < 1, "the CPU draws this differently"
        if find_spec("skimage") and find_spec("trimesh") and sizes.seconds >= Sizes.seconds:
            print(f"  mesh: {nvs.export_mesh(project=copy, run=run, device=str(device), resolution=128).faces:,} faces")
        else:
            print("  mesh: not made; it needs scikit-image, trimesh and a full run")
