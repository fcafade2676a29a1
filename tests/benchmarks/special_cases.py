"""What shows the methods for changing light, unknown poses, motion and surfaces. Both sides get one budget."""

import shutil
from statistics import fmean

import numpy as np
import trimesh
from PIL import Image

from nvs.project.directory import open_project
from nvs.project.runs import open_run
from nvs.synthetic.still_life import PHOTO_COUNT, PHOTO_SIZE, write_photos
from tests.benchmarks.exact_surface import distances, project_to_scene
from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import nvs, work
from tests.support.disturbed import pose_errors, write_disturbed_source
from tests.support.scenes import paste_occluders, write_cards, write_moving


class Contest:
    """Runs with one budget, on one project."""

    def __init__(self, bench, folder, seconds, source, *options):
        self.folder, self.project = folder, folder / "project"
        self.common = "-p", self.project, "--device", bench.device
        self.budget = ("--time", f"{bench.yardstick.scaled(seconds):.1f}s") if seconds else ()
        nvs("process", source, "-p", self.project, *options)

    def train(self, method, *options):
        """Returns what it got done, in words."""
        trained = nvs("train", "--method", method, *options, *self.budget, *self.common)
        return f"{trained.result['seconds']:.0f} s, {work(trained)}"

    def score(self, *options):
        return nvs("eval", *options, *self.common).result

    @property
    def run(self):
        return open_run(open_project(self.project))


def statue(bench, folder):
    source, figures = bench.data / "statue", []
    contest = Contest(bench, folder, 120, source, "--object-masks", source / "masks")
    for method, *options in (("field", "--no-appearance"), ("nerf-w",)):
        note = contest.train(method, *options, "--holdout", 8)
        nvs("render", "--path", "test", "-o", folder / method, *contest.common)
        psnr = fmean(_on_the_right_of_the_object(view, folder / method) for view in contest.run.held_out_views)
        figures.append(Figure(f"{' '.join([method, *options])}, dB", psnr, note=note))
    return [*figures, Figure("nerf-w leads by", figures[1].value - figures[0].value, at_least=2)]


def _on_the_right_of_the_object(view, pictures):
    photo, picture = view.read_picture(), np.asarray(Image.open((pictures / view.name).with_suffix(".png")))
    errors = (photo[..., :3] / 255 - picture[..., :3] / 255)[:, view.camera.width // 2 :]
    return -10 * np.log10(np.mean(errors[photo[:, view.camera.width // 2 :, 3] == 255] ** 2))


def occluders(bench, folder):
    """The held-out photos stay clean."""
    write_disturbed_source(folder / "clean/source", PHOTO_COUNT, PHOTO_SIZE)
    hidden = paste_occluders(shutil.copytree(folder / "clean/source", folder / "pasted/source") / "images")
    figures = []
    for kind in ("clean", "pasted"):
        contest = Contest(bench, folder / kind, 90, folder / kind / "source")
        for method in ("field", "nerf-w"):
            note = contest.train(method, "--holdout", 8, "--no-appearance", "--no-refine-poses")
            figures.append(Figure(f"{method}, {kind}, dB", contest.score("--right-half")["psnr"], note=note))
    loss = max(figures[0].value, figures[1].value) - figures[3].value
    return [*figures, Figure("  below the better clean run by", loss, at_most=2, note=f"{hidden:.0%} hidden")]


def barf(bench, folder):
    """Three draws of the cameras, since a search can fail on one and not on another."""
    figures = []
    for seed in range(3):
        cameras = write_cards(folder / f"{seed}/source", seed=seed)
        contest = Contest(bench, folder / str(seed), None, folder / f"{seed}/source", "--no-poses")
        note, exact = (
            contest.train("barf", "--steps", 12_000),
            {f"{index:03}.png": each.pose for index, each in enumerate(cameras)},
        )
        turned, _ = pose_errors(contest.run.training_views, exact)
        figures.append(Figure("mean rotation error, degrees", turned, at_most=1, note=note))
    return figures


def d_nerf(bench, folder):
    contest = Contest(bench, folder, 240, write_moving(folder / "source"))
    (base_note, base), (note, psnr) = ((contest.train(each), contest.score()["psnr"]) for each in ("field", "d-nerf"))
    return [
        Figure("d-nerf, dB", psnr, at_least=27, note=note),
        Figure("  above field by", psnr - base, at_least=4, note=base_note),
    ]


def neus(bench, folder, *, options=()):
    """From the photos alone. A mesh's error is the mean of its distances to the truth and back."""
    write_photos(folder / "source")
    contest, figures = Contest(bench, folder, 150, folder / "source"), []
    for method in ("field", "neus"):
        note, mesh = contest.train(method, *options), folder / f"{method}.ply"
        nvs("export-mesh", "--method", "marching-cubes", "--frame", "source", "-o", mesh, *contest.common)
        (_, there), (_, back) = distances(
            trimesh.load_mesh(mesh, process=False).apply_transform(project_to_scene(contest.project))
        )
        parts = f"{there.mean():.2f} and {back.mean():.2f}, medians {np.median(there):.2f} and {np.median(back):.2f}"
        figures.append(Figure(f"{method}, footprints", (there.mean() + back.mean()) / 2, note=f"{parts}; {note}"))
    return [*figures, Figure("neus over field", figures[1].value / figures[0].value, at_most=1)]
