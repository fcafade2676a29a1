"""Measure the methods for changing light, unknown poses, motion and surfaces, against `field` or the truth."""

import shutil
from statistics import fmean

import numpy as np
import trimesh
from PIL import Image

from nvs.synthetic.still_life import PHOTO_COUNT, PHOTO_SIZE, write_photos
from tests.benchmarks.exact_surface import distances, project_to_scene
from tests.benchmarks.figures import Figure
from tests.benchmarks.scoring import psnr
from tests.benchmarks.training import Experiment, compare
from tests.support.disturbed import pose_errors, write_disturbed_source
from tests.support.scenes import paste_occluders, write_cards, write_moving


def statue(bench, folder):
    source, figures = bench.data / "statue", []
    experiment = Experiment(bench, folder, source, "--object-masks", source / "masks")
    for seconds, method, *options in ((120, "field", "--no-appearance"), (120, "nerf-w"), (40, "splat")):
        note = experiment.train(method, *options, "--holdout", 8, "--time", f"{seconds}s")
        experiment.nvs("render", "--path", "test", "-o", folder / method)
        score = fmean(_on_the_right_of_the_object(view, folder / method) for view in experiment.run.held_out_views)
        figures.append(Figure(f"{' '.join([method, *options])}, dB", score, note=note))
    field, nerf_w, splat = (figure.value for figure in figures)
    return [
        *figures,
        Figure("nerf-w leads field by", nerf_w - field, at_least=2),
        Figure("splat, in a third of the time, leads nerf-w by", splat - nerf_w, at_least=0),
    ]


def _on_the_right_of_the_object(view, pictures):
    photo, picture = view.read_picture(), np.asarray(Image.open((pictures / view.name).with_suffix(".png")))
    scored = (photo[..., 3] == 255) & (np.arange(view.camera.width) >= view.camera.width // 2)
    return psnr(photo[scored, :3] / 255, picture[scored, :3] / 255)


def occluders(bench, folder):
    """The held-out photos stay clean."""
    write_disturbed_source(folder / "clean/source", PHOTO_COUNT, PHOTO_SIZE)
    hidden = paste_occluders(shutil.copytree(folder / "clean/source", folder / "pasted/source") / "images")
    figures = []
    for kind in ("clean", "pasted"):
        experiment = Experiment(bench, folder / kind, folder / kind / "source")
        for method in ("field", "nerf-w"):
            note = experiment.train(method, "--holdout", 8, "--time", "90s", "--no-appearance", "--no-refine-poses")
            figures.append(Figure(f"{method}, {kind}, dB", experiment.score("--right-half")["psnr"], note=note))
    loss = max(figures[0].value, figures[1].value) - figures[3].value
    return [*figures, Figure("  below the better clean run by", loss, at_most=2, note=f"{hidden:.0%} hidden")]


def barf(bench, folder):
    """Three draws of the cameras, since a search can fail on one and not on another."""
    figures = []
    for seed in range(3):
        cameras = write_cards(folder / f"{seed}/source", seed=seed)
        experiment = Experiment(bench, folder / str(seed), folder / f"{seed}/source", "--no-poses")
        note, exact = (
            experiment.train("barf", "--steps", 12_000),
            {f"{index:03}.png": each.pose for index, each in enumerate(cameras)},
        )
        turned, _ = pose_errors(experiment.run.training_views, exact)
        figures.append(Figure("mean rotation error, degrees", turned, at_most=1, note=note))
    return figures


def d_nerf(bench, folder):
    figures, experiment, scored = compare(bench, folder, write_moving(folder / "source"), "d-nerf", 240)
    note = experiment.train("field", "--time", "240s")
    return [
        *figures,
        Figure("  above field by", scored.result["psnr"] - experiment.score()["psnr"], at_least=4, note=note),
    ]


def neus(bench, folder):
    """From the photos alone. A mesh's error is the mean of its distances to the truth and back."""
    write_photos(folder / "source")
    experiment, figures = Experiment(bench, folder, folder / "source"), []
    for method in ("field", "neus"):
        note, mesh = experiment.train(method, "--time", "150s"), folder / f"{method}.ply"
        experiment.nvs("export-mesh", "--method", "marching-cubes", "--frame", "source", "-o", mesh)
        (_, there), (_, back) = distances(
            trimesh.load_mesh(mesh, process=False).apply_transform(project_to_scene(experiment.project))
        )
        parts = f"{there.mean():.2f} and {back.mean():.2f}, medians {np.median(there):.2f} and {np.median(back):.2f}"
        figures.append(Figure(f"{method}, footprints", (there.mean() + back.mean()) / 2, note=f"{parts}; {note}"))
    return [*figures, Figure("neus over field", figures[1].value / figures[0].value, at_most=1)]
