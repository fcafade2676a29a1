"""Write projects.tar.xz: projects in format 1, with a finished and an unfinished run of every method.

This script runs at commit 2f88da7 (nvs 0.1.0) and uses that commit's internal names. Do not update it when the code
changes, and do not write the archive with newer code: its purpose is to hold what users of that release have on disk.

    git worktree add ../nvs-0.1.0 2f88da7
    PYTHONPATH=../nvs-0.1.0:../nvs-0.1.0/cli python tests/format1/write_fixture.py

Each case is trained, interrupted and copied, and the copy is resumed. So the finished run NAME is exactly what that
commit made of the run NAME-unfinished. What it measured goes to expected.json.
"""

import json
import shutil
import tarfile
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from nvs.formats.point_ply import write_points
from nvs.models.methods import METHODS
from PIL import Image
from scipy.spatial.transform import Rotation

import nvs
from nvs.geometry.box import Box
from nvs.project.crop import write_crop
from nvs.project.directory import open_project
from tests.cli.running import interrupt_training_at
from tests.support.balls import write_balls
from tests.support.scenes import cards, write_cards, write_moving

# These make the models tiny. Every other real-valued setting is moved a little from its default by `shrunk`.
SMALL = {
    **{"rays": 300, "effort": 4000, "effort_doubles_after": 40, "warm_up_steps": 3, "rays_at_once": 700},
    **{"levels": 4, "entries": 256, "coarsest": 4, "finest": 48, "density_width": 16, "colour_widths": (16,)},
    **{"proposals": (10,), "proposal_entries": 64, "proposal_finest": 40, "proposal_rest": 2, "samples": 7},
    **{"layers": 3, "width": 16, "colour_width": 8, "frequencies": 3, "direction_frequencies": 1},
    **{"coarse": 6, "fine": 5, "proposal_layers": 1, "proposal_width": 12},
    **{"resolutions": (5, 7, 9), "milestones": (0.3, 0.85), "density_components": 2, "colour_components": 3},
    **{"degree": 1, "shortest_step": 1 / 40, "motion_cells": (2, 5), "motion_widths": (16,)},
    **{"appearance_width": 32, "transient_cells": 10, "transient_entries": 128},
    **{"planes": 5, "texels": 1500, "most_stacks": 1, "taught": 2},
    **{"sweep_side": 28, "most_photos": 5, "most_pixels": 100_000},
    **{"growth_rounds": 9, "growth_until": 0.92, "smoothing_every": 2},
}
CORRECTED = {"refine_poses": True, "appearance": True}


@dataclass(frozen=True)
class Case:
    method: str
    project: str = "scene"
    options: dict = field(default_factory=dict)  # of nvs.train
    settings: dict = field(default_factory=dict)
    steps: int = 24
    last_step: int | None = 16  # before the interruption; None for a run that was killed before it saved a model


CASES = {
    "splat": Case("splat", settings={"splat_density": 0.3}),
    "splat-surface": Case("splat", options={"surface": True, "max_splats": 150, **CORRECTED}),
    "splat-from": Case("splat", options={"from_run": "splat-surface", "batch": 2}, steps=12, last_step=6),
    "field": Case("field", settings={"rays": None, "decay": 0.02}),
    "field-surface": Case("field", options={"surface": True, **CORRECTED}),
    "nerf": Case("nerf"),
    "mip-nerf": Case("mip-nerf"),
    "mip-nerf-360": Case("mip-nerf-360"),
    "instant-ngp": Case("instant-ngp", "object"),
    "nerfacto": Case("nerfacto", options={"batch": 2}),
    "zip-nerf": Case("zip-nerf", settings={"features": 12}),
    "plenoxels": Case("plenoxels", "object", {}, {"resolutions": (5, 7), "milestones": (0.25,)}, 14, 8),
    "tensorf": Case("tensorf"),
    "tensorf-cp": Case("tensorf-cp"),
    "nerf-w": Case("nerf-w"),
    "barf": Case("barf", "unposed"),
    "d-nerf": Case("d-nerf", "timed", settings={"unfolded_by": 0.9}),
    "neus": Case("neus"),
    "warp": Case("warp", last_step=None),
    "mpi": Case("mpi"),
}
SCORED = ["plenoxels", "plenoxels-unfinished"]  # Only these keep the files of `eval`, whose pictures are large.


def write_projects(folder, width=32):
    """An open scene with sparse points and a mask, its photos without poses, an object with alpha, and a moving one."""
    with TemporaryDirectory() as temporary:
        sources = Path(temporary)
        cameras, points, colours = write_cards(sources / "cards", 8, width), [], []
        nvs.process(sources / "cards", project=folder / "unposed", poses=False)
        for index, camera in enumerate(cameras[1:3], 1):
            rays = camera.directions(camera.pixel_centres()) * cards().surface(camera).depth[..., None]
            points.append((camera.position + rays)[::3, ::3].reshape(-1, 3))
            colours.append(np.array(Image.open(sources / f"cards/{index:03}.png"))[::3, ::3].reshape(-1, 3))
        write_points(sources / "cards/points.ply", np.concatenate(points), np.concatenate(colours))
        transforms = sources / "cards/transforms.json"
        transforms.write_text(json.dumps(json.loads(transforms.read_text()) | {"ply_file_path": "points.ply"}))
        (sources / "masks").mkdir()
        for index, camera in enumerate(cameras):
            mask = np.full((camera.height, camera.width), 255, np.uint8)
            mask[:4, : index + 2] = 0
            Image.fromarray(mask).save(sources / f"masks/{index:03}.png")
        nvs.process(sources / "cards", project=folder / "scene", masks=sources / "masks")
        nvs.process(write_balls(sources / "balls", (width,), (8, 1)), project=folder / "object")
        nvs.process(write_moving(sources / "moving", width, (12, 1)), project=folder / "timed")


def shrunk(method, own):
    """No setting keeps its default where that can be avoided, so that a key that a reader drops is noticed."""

    def moved(value):
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        return float(f"{0.93 * value:.4g}") if isinstance(value, float) else value

    return replace(method, **{key: (SMALL | own).get(key, moved(value)) for key, value in asdict(method).items()})


def measure(project, run):
    scores = nvs.eval(project=project, run=run, device="cpu")
    return {"psnr": scores.psnr, "ssim": scores.ssim, "fitted_psnr": scores.fitted and scores.fitted.psnr}


def write_runs(folder, name, case, shrink=True):
    project, kind, unfinished = folder / case.project, METHODS[case.method], f"{name}-unfinished"
    options = {"method": case.method, "steps": case.steps, "seed": 3, **case.options}
    options |= {"holdout": 8} if case.project == "scene" else {}
    with pytest.MonkeyPatch.context() as patch:
        if shrink:  # On a CPU, training calls `small` on a method that has it.
            small = getattr(kind, "small", lambda self: self)
            tiny = type(name, (kind,), {"small": lambda self: shrunk(small(self), case.settings)})
            patch.setitem(METHODS, case.method, tiny)
        interrupt_training_at(patch, case.last_step)
        run = nvs.train(project=project, name=unfinished, device="cpu", **options).model.parent
    if case.last_step is None:
        for path in run.iterdir():
            if path.name != "config.json":
                path.unlink()
    shutil.copytree(run, run.with_name(name))
    steps = nvs.train(project=project, name=name, resume=True, device="cpu").steps
    settings = json.loads((run / "config.json").read_text())["settings"]
    defaults = json.loads(json.dumps(asdict(kind())))
    return {
        "project": case.project,
        "method": case.method,
        "steps": steps,
        "finished": measure(project, name),
        "unfinished": None if case.last_step is None else measure(project, unfinished),
        "changed_settings": {key: value for key, value in settings.items() if value != defaults[key]},
    }


def write_viewer_files(project):
    """A crop box and a camera path, with the number of splats that the box keeps and the path's mean colours."""
    common = {"project": project, "run": "splat"}
    axes = Rotation.from_euler("z", 25, degrees=True).as_matrix()
    write_crop(open_project(project), Box(np.array([0.2, -0.5, 0.1]), np.array([2.0, 3.5, 1.5]), axes))
    path = nvs.render(path="interpolate", frames=3, output=project / "paths/flight.json", device="cpu", **common).output
    with TemporaryDirectory() as temporary:
        splats = nvs.export_splats(output=Path(temporary, "cropped.ply"), **common).splats
        frames = nvs.render(path=path, output=Path(temporary, "frames"), device="cpu", **common).output
        colours = [np.mean(Image.open(each), (0, 1)).tolist() for each in sorted(frames.glob("*.png"))]
    return {"cropped_splats": splats, "path_colours": colours}


def write_all(folder, cases, shrink=True):
    write_projects(folder)
    runs = {name: write_runs(folder, name, case, shrink) for name, case in cases.items()}
    return {"runs": runs, **write_viewer_files(folder / "scene")}


def main():
    assert {case.method for case in CASES.values()} == set(METHODS)
    here = Path(__file__).parent
    with TemporaryDirectory() as temporary:
        folder = Path(temporary)
        expected = write_all(folder, CASES) | {"scored": SCORED}
        (here / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
        for path in folder.glob("*/runs/*/*"):
            if path.name in ("metrics.json", "comparison.png", "curves.png") and path.parent.name not in SCORED:
                path.unlink()
        with tarfile.open(here / "projects.tar.xz", "w:xz", preset=9) as archive:
            for project in sorted(folder.iterdir()):
                archive.add(project, project.name)


if __name__ == "__main__":
    main()
