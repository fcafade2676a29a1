"""Other splat trainers on the same photos, where they are at hand. Each is scored through the .ply that it writes."""

import json
import shutil
from importlib.util import find_spec

import numpy as np

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import BenchError, measure, module
from tests.benchmarks.scoring import psnr

_OPENSPLAT_STEPS = 500, 2000
_GSPLAT_STEPS = 2000, 7000


def peers(bench, folder, *, row):
    from nvs.project.directory import open_project
    from nvs.project.runs import open_run

    run = open_run(open_project(folder.with_name(row) / "project"), None)
    given, figures = _training_photos(run, folder / "project"), []

    def scored(system, steps, seconds, done, file):
        note = None if done.peak_gb is None else f"{done.peak_gb:.1f} GB"
        return Figure(
            f"{system}, {steps:,} steps, dB",
            _score(file, run, bench.device),
            note=note or "",
            curve=(row, system, seconds),
        )

    for steps in _OPENSPLAT_STEPS if bench.opensplat else ():
        file = folder / f"opensplat-{steps}.ply"
        device = ["--cpu"] if bench.device == "cpu" else []
        done = measure([bench.opensplat, given, "-o", file, *_opensplat_schedule(steps), *device])
        # The time includes its start-up, since it does not time its loop.
        figures.append(scored("OpenSplat", steps, done.seconds, done, file))
    for steps in _GSPLAT_STEPS if find_spec("gsplat") and bench.device.startswith("cuda") else ():
        file = folder / f"gsplat-{steps}.ply"
        done = module("tests.benchmarks.with_gsplat", run.project.root, steps, bench.device, file)
        figures.append(scored("gsplat", steps, float(done.output.split()[-1]), done, file))
    if not figures:
        raise BenchError("it needs a peer: give OPENSPLAT=, or install gsplat and give DEVICE=cuda")
    return figures


def _opensplat_schedule(steps):
    """Its default schedule is for 30,000 steps. A short run would never densify or reach the full size with it."""
    options = {
        "--num-iters": steps,
        "--num-downscales": 2,
        "--resolution-schedule": steps // 4,
        "--sh-degree-interval": steps // 10,
        "--densify-from": steps // 10,
        "--refine-every": steps // 10,
    }
    return [word for option in options.items() for word in option]


def _training_photos(run, folder):
    """A copy of the project that does not list the held-out ones."""
    root = run.project.root
    shutil.copytree(root, folder, ignore=shutil.ignore_patterns("runs", "colmap", "exports", "renders"))
    content, kept = (
        json.loads((root / "transforms.json").read_text()),
        {view.picture_path for view in run.training_views},
    )
    content["frames"] = [frame for frame in content["frames"] if root / frame["file_path"] in kept]
    (folder / "transforms.json").write_text(json.dumps(content))
    return folder


def _score(file, run, device):
    import nvs

    scene = nvs.load(file, up="z", device=device)
    pictures = (scene.render(scene.from_source(view.camera), background=(0, 0, 0)).rgb for view in run.held_out_views)
    return float(
        np.mean(
            [
                psnr(picture, view.read_picture() / 255)
                for picture, view in zip(pictures, run.held_out_views, strict=True)
            ]
        )
    )
