"""`nvs render`: a video or pictures of a trained run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np

from nvs import progress
from nvs.api.arguments import check_choice, check_count
from nvs.api.destinations import check_destination, writing
from nvs.api.loading import as_photographed, load_run
from nvs.errors import NvsError
from nvs.formats.video import write_video
from nvs.geometry.paths import reframed, typical_camera
from nvs.project.runs import Run
from nvs.project.views import View
from nvs.rendering.flights import FLIGHTS, FRAME_RATE, plan_flight
from nvs.rendering.folders import frame_names, frames_in, write_pictures
from nvs.rendering.pictures import CHANNELS, colour_picture, viewpoint_of

MAX_SIDE = 8192
MAX_FRAMES = 36_000

_SPLITS = ("train", "test")
_PHOTOS_PER_SECOND = 4


@dataclass(frozen=True)
class RenderResult:
    run: str
    path: str
    channel: str
    output: Path  # the video, or the folder of pictures
    frames: int
    width: int  # of the first frame
    height: int


def render(
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    path: str = "orbit",
    output: str | Path | None = None,
    channel: str = "rgb",
    size: tuple[int, int] | None = None,
    frames: int | None = None,
) -> RenderResult:
    """Render a run along a camera path.

    `path` is orbit, spiral or interpolate, or train or test for the photos' own cameras. `output` is an .mp4 file or
    a folder for PNGs; by default it lies in the project's renders/, and is a folder for train and test. `channel` is
    rgb, depth, normal or alpha. `size` is (width, height), by default the photos'.
    """
    _check_arguments(path, channel, size, frames)
    as_video = path not in _SPLITS if output is None else _is_video(Path(output))
    opened, model = load_run(project, run, device)
    if output is None:
        name = f"{opened.name}-{path}" + ("" if channel == "rgb" else f"-{channel}") + (".mp4" if as_video else "")
        output = opened.project.renders_folder / name
    output = Path(output)
    check_destination(opened.project, output, is_folder=not as_video)

    if path in _SPLITS:
        views = _views_of(opened, path)
        viewpoints = [viewpoint_of(view) for view in views]
        names = [str(PurePosixPath(view.name).with_suffix(".png")) for view in views]
        # A picture's own path can lead from a harmless folder into one that is not.
        for folder in {(output / name).parent for name in names} if not as_video else ():
            check_destination(opened.project, folder, is_folder=True)
    else:
        viewpoints = plan_flight(path, model, opened.training_views, frames)
        names = frame_names(len(viewpoints))
    if size is None and as_video:
        usual = typical_camera([viewpoint.camera for viewpoint in viewpoints])
        size = (usual.width, usual.height)
    if size is not None:
        viewpoints = [replace(viewpoint, camera=reframed(viewpoint.camera, *size)) for viewpoint in viewpoints]

    in_turn = progress.track("Rendering", viewpoints)
    if path in _SPLITS and channel == "rgb":  # the pictures that `eval` scores
        models = map(as_photographed(opened, model), views)
        pictures: Iterator[np.ndarray] = (colour_picture(next(models), viewpoint) for viewpoint in in_turn)
    else:
        pictures = map(CHANNELS[channel](model, viewpoints), in_turn)
    size = (viewpoints[0].camera.width, viewpoints[0].camera.height)
    with writing(output):
        if as_video:
            size = write_video(output, pictures, size, _PHOTOS_PER_SECOND if path in _SPLITS else FRAME_RATE)
        else:
            write_pictures(output, names, pictures, stale=[] if path in _SPLITS else frames_in(output))
    return RenderResult(opened.name, path, channel, output, len(viewpoints), *size)


def _check_arguments(path: str, channel: str, size: tuple[int, int] | None, frames: int | None) -> None:
    check_choice("--path", path, [*FLIGHTS, *_SPLITS])
    check_choice("--channel", channel, CHANNELS)
    if size is not None:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise NvsError(f"The size must be a width and a height, such as (1280, 720), not {size!r}.")
        for side in size:
            check_count("Each side of --size", side, 1, MAX_SIDE)
    if frames is not None:
        if path in _SPLITS:
            raise NvsError(f"--path {path} renders one picture for each photo. Leave out --frames.")
        check_count("--frames", frames, 1, MAX_FRAMES)


def _is_video(output: Path) -> bool:
    if output.suffix.lower() == ".mp4":
        return True
    if re.fullmatch(r"\.[a-z][a-z0-9]{2,3}", output.suffix.lower()) and not output.is_dir():
        raise NvsError(f"Cannot render to a {output.suffix} file. Give -o a name ending in .mp4, or a folder for PNGs.")
    return False


def _views_of(run: Run, split: str) -> list[View]:
    views = run.training_views if split == "train" else run.held_out_views
    if not views:
        raise NvsError(f"The run '{run.name}' held no photos out. Use --path train, or `nvs train --holdout 8` first.")
    return views
