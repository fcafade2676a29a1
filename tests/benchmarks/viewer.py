"""The viewer: its frame rate, its page in a real browser, and what it costs a run that nobody watches."""

import re
import shutil
import signal
import time
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from scipy.spatial.transform import Rotation

from tests.benchmarks.figures import Figure
from tests.benchmarks.measuring import BenchError, nvs, program
from tests.benchmarks.scoring import psnr

_SPLATS = 250_000
_WINDOW = (1280, 720)
_CANVAS = (876, 720)  # what the panel leaves of the window in Chromium
_GRIP = 28  # pixels from a gizmo's middle to a place on its arrow
_WARM_UP, _LAP = 2, 10  # seconds
_STEPS = 1000


def viewer_speed(bench, folder, *, row):
    """A client that draws nothing circles the scene, sending its camera 50 times a second as the page does."""
    from tests.support.visitor import Visitor

    file = topped_up(folder.with_name(row) / "project", folder / "scene.ply")
    with _viewing(file, "--device", bench.device) as url, Visitor(url) as visitor:
        while not visitor.got("ReplayDoneMessage"):
            visitor.receive(1)
        (position, target, fov), began = visitor.placed(), time.perf_counter()
        for until in (_WARM_UP, _WARM_UP + _LAP):
            visitor.receive()
            visitor.messages.clear()
            while (now := time.perf_counter() - began) < until:
                turn = Rotation.from_euler("z", 2 * np.pi * now / _LAP)
                visitor.look(turn.apply(position), turn.apply(target), fov, _WINDOW)
                time.sleep(0.02)
        widths, stopped = np.array([picture.width for picture in visitor.pictures()]), time.perf_counter()
        while visitor.pictures()[-1].size != _WINDOW and time.perf_counter() < stopped + 30:
            visitor.receive(0.1)
        sharp = time.perf_counter() - stopped
    return [
        Figure("frames a second, 640x360 or more", (widths >= 640).sum() / _LAP, 15, note=f"{_SPLATS:,} splats"),
        Figure("frames a second, any size", len(widths) / _LAP),
        Figure("median width, pixels", float(np.median(widths))),
        Figure("from rest to 1280x720, s", sharp),
    ]


def in_chromium(bench, folder, *, row):
    """Its screenshots stay in the row's folder, to be looked at."""
    import nvs as api
    from nvs.formats.camera_path import read_camera_path
    from nvs.project.crop import read_crop
    from nvs.project.directory import open_project
    from nvs.project.runs import open_run
    from nvs.viewer.framing import OrbitCamera
    from nvs.viewer.scene import ViewerScene
    from tests.support.browser import Page, chromium

    program("chromium")
    project = shutil.copytree(folder.with_name(row) / "project", folder / "project")
    viewer_scene = ViewerScene.of_project(opened := open_project(project), open_run(opened))
    start = OrbitCamera(viewer_scene.cameras[0]).keyframe(_CANVAS[0] / _CANVAS[1])
    centre = viewer_scene.viser_frame.centre
    level = api.look_at(start.pose[:3, 3], start.pose[:3, 3] - start.pose[:3, 2], fov=start.fov, size=_CANVAS)
    middle, above = level.project(centre + np.array([[0, 0, 0], [0, 0, 1e-3 * viewer_scene.distance]]))[0]
    arrow = middle + _GRIP * (above - middle) / np.linalg.norm(above - middle)  # the box's, upwards

    def shoot(name):
        page.page.wait_for_timeout(4000)
        page.page.screenshot(path=folder / f"{name}.png")

    with _viewing("-p", project, "--device", bench.device) as url, chromium() as browser:
        page = Page(browser, url, (1200, 720))
        page.read("Add keyframe")
        shoot("start")
        shown = page.picture() / 255
        page.press("Add keyframe")
        page.tick("Show path")
        page.tick("Crop exports")
        shoot("crop")
        page.drag(*arrow, 0, -40)
        shoot("crop-moved")
        page.tick("Edit box")
        page.drag(300, 600, 60, 0)
        shoot("cropped")
        page.press("Add keyframe")
        page.press("Save path")
        page.read("path-1.json in the project")
        page.choose("Show", "Normals")
        page.tick("Sparse points")
        shoot("normals")

    scene = api.load(project=project, device=bench.device)
    camera = read_camera_path(project / "paths/path-1.json").frames[0].camera(*shown.shape[1::-1])
    raised = (camera.project(centre)[0] - camera.project(read_crop(opened).box.centre)[0])[1]
    problems = page.problems
    return [
        Figure("page errors and outside requests", len(problems), at_most=0, note="; ".join(problems)),
        Figure("screenshot against the saved path, dB", psnr(shown, scene.render(camera).rgb), at_least=33),
        Figure("the saved box after a drag of 40, pixels", raised, 30, 50),
    ]


def watching_cost(bench, folder, *, row):
    """The quickest of three runs each way, taken in turn."""
    project = shutil.copytree(folder.with_name(row) / "project", folder / "project")
    common = ("train", "-p", project, "--steps", _STEPS, "--device", bench.device)
    runs = [[nvs(*common, *more).result["seconds"] for more in ((), ("--view", "--port", 0))] for _ in range(3)]
    plain, watched = np.min(runs, axis=0).tolist()
    return [
        Figure("the loop with --view, % longer", 100 * (watched / plain - 1), at_most=5),
        Figure("the loop without, s", plain, note=f"{_STEPS:,} steps"),
        Figure("the idle viewer, % of one core", 100 * _idle_share(project, plain), at_most=5),
    ]


def _idle_share(project, seconds):
    """Processor time for a run's turns without its steps, the server's threads included. Wall times drift far more."""
    from nvs.models.load import load_run
    from nvs.viewer.address import HOST, Address
    from nvs.viewer.scene import ViewerScene
    from nvs.viewer.server import listening
    from nvs.viewer.viewer import Viewer

    run, model = load_run(project, None, "cpu")
    with listening(Address(HOST, 0)) as (server, _):
        viewer, began = Viewer(server, ViewerScene.of_project(run.project, run), model), time.process_time()
        for _ in range(_STEPS):
            viewer.watch(model)
            time.sleep(seconds / _STEPS)
        return (time.process_time() - began) / seconds


def topped_up(project, file):
    """The project's splats as a file, with some left out or repeated a little way off, so that there are _SPLATS."""
    import nvs as api
    from nvs.formats.splats.io import read_splats, write_splats

    splats, notes = read_splats(api.export_splats(project=project, output=file).output)
    random = np.random.default_rng(0)
    chosen = splats[np.sort(np.resize(random.permutation(len(splats)), _SPLATS))]
    shifts = random.normal(size=(_SPLATS, 3)) * np.exp(chosen.log_scales.min(1, keepdims=True))
    write_splats(file, replace(chosen, positions=chosen.positions + shifts), notes)
    return file


@contextmanager
def _viewing(*arguments):
    """The URL of `nvs view`, in a process of its own."""
    from tests.cli.running import start_python

    with start_python("-m", "nvs_cli", "view", *arguments, "--no-browser", "--port", 0) as child:
        try:
            url = next((found[0] for line in child.stderr if (found := re.search(r"http://\S+", line))), None)
            if url is None:
                raise BenchError("nvs view did not start")
            yield url
        finally:
            child.send_signal(signal.SIGTERM)
            child.communicate()
