"""`nvs render`: a video or pictures of a trained run, or of a splat file."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from nvs import progress
from nvs.api.conditions import Times, lit, timed
from nvs.api.loading import as_photographed, load_run
from nvs.api.routes import SPLITS, Route, Shots, plan
from nvs.api.subjects import Subject, check_one_subject
from nvs.arguments import check_choice, coerce_arguments
from nvs.errors import NvsError
from nvs.formats.camera_path import CameraPath, write_camera_path
from nvs.formats.images import video_writer
from nvs.formats.images.video_writer import write_video
from nvs.geometry.keyframes import Keyframe
from nvs.geometry.paths import reframed, typical_camera
from nvs.models.base import HoleCounter
from nvs.project.destinations import check_destination, claim_outputs, staged
from nvs.rendering.folders import frame_names, frames_in, is_render, write_pictures
from nvs.rendering.pictures import CHANNELS, colour_picture
from nvs.rendering.raw_depth import INDEX, array_names, arrays_in, write_raw_depth
from nvs.training.budget import parse_duration

_RAW_DEPTH = "raw-depth"
_FOLDER, _MP4, _GIF, _JSON = "", ".mp4", ".gif", ".json"
_EDITABLE_KEYFRAMES = 12  # in a written path that was not made from any


@dataclass(frozen=True)
class RenderResult:
    run: str | None  # None for a splat file
    path: str
    channel: str
    output: Path  # the video, the folder of pictures, or the path file
    frames: int
    width: int  # of the first frame
    height: int
    fps: float
    holes: float | None  # the share of a picture that the model has nothing for, if it can tell


@coerce_arguments()
def render(
    file: str | Path | None = None,
    *,
    project: str | Path | None = None,
    run: str | None = None,
    device: str = "auto",
    path: str | Path = "orbit",
    output: str | Path | None = None,
    channel: str = "rgb",
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    duration: str | float | None = None,
    fps: float | None = None,
    radius: float | None = None,
    height: float | None = None,
    time: Times = None,
    appearance: str | Sequence[str] | None = None,
    blend: float | None = None,
    path_frame: str | Path | None = None,
    dataparser: str | Path | None = None,
    up: str | None = None,
    force: bool = False,
) -> RenderResult:
    """Render a run, or the splat `file`, along a camera path.

    path        orbit, spiral, interpolate or still; train or test for the photos' own cameras; or a camera_path.json.
    output      An .mp4 or .gif, a folder for pictures, or a .json to save the path and render nothing. By default
                it lies in the project's renders/, or for a `file` in the current folder.
    channel     rgb, depth, normal or alpha; or raw-depth, for a folder of .npy arrays.
    size        (width, height); by default the photos', or the path file's.
    frames, duration, fps
                Any two set the third. `duration` is seconds, or text such as "90s".
    radius      For orbit and spiral: a factor on the camera's distance from what it looks at.
    height      For those too: how far to raise the camera, as a share of that distance.
    time        In a scene that moves: one time, or (from, to). By default the path's own, or else a sweep of all.
    appearance  For nerf-w: a training photo's name, for its light; or several, to pass from each to the next.
    blend       Stay at this place among those, from 0 at the first to 1 at the last.
    path_frame  The coordinates of the path file: project, source, or the source's transforms.json for those before
                its applied_transform. By default they follow from the path, or from `dataparser`.
    dataparser  nerfstudio's dataparser_transforms.json, which leads from there to the frame of its viewer.
    up          The `file`'s axis that points up, such as "z" or "-y".
    force       Replace files that nvs did not write, or that have been changed since.
    """
    seconds = None if duration is None else parse_duration(duration)
    route = Route(str(path), size, frames, seconds, fps, radius, height, path_frame, dataparser)
    check_choice("--channel", channel, [*CHANNELS, _RAW_DEPTH])
    check_one_subject(file, project, run, up)
    kind = _kind_of_output(output, route, channel)
    if appearance and kind == _JSON:
        raise NvsError("A path file cannot hold an appearance. Leave out --appearance, and give it when rendering.")
    subject = (
        Subject.of_run(*load_run(project, run, device)) if file is None else Subject.of_file(Path(file), device, up)
    )
    home = subject.run.project if subject.run else None
    if output is None:
        name = f"{subject.name}-{Path(path).stem}" + ("" if channel == "rgb" else f"-{channel}") + kind
        output = home.renders_folder / name if home else name
    output = Path(output)
    inputs = [file, path if route.is_file else None, path_frame, dataparser]
    claim = partial(claim_outputs, home, force=force, inputs=inputs)
    check_destination(home, output, is_folder=kind == _FOLDER)
    one_file = None if kind == _FOLDER else claim([output])  # a folder's files are known only from the path

    shots = plan(route, subject, video_writer.DEFAULT_GIF_FPS if kind == _GIF else None)
    viewpoints = lit(timed(shots.viewpoints, subject.model, time), subject.run, subject.model, appearance, blend)
    shots, holes = replace(shots, viewpoints=viewpoints), HoleCounter()
    if kind != _FOLDER and size is None:
        shots = _at_one_size(shots, video_writer.DEFAULT_GIF_SIDE if kind == _GIF else None)
    count, size = len(shots.viewpoints), (shots.viewpoints[0].camera.width, shots.viewpoints[0].camera.height)
    names, stale = _folder_content(output, shots, channel, force) if one_file is None else ([], [])
    with staged(one_file or claim([output / name for name in names], folder=output, stale=stale)) as folder:
        if kind == _JSON:
            write_camera_path(folder / output.name, route.for_file(_as_path(shots, size), subject))
        elif kind == _MP4:
            size = write_video(folder / output.name, _pictures(subject, shots, channel, holes), size, shots.fps)
        elif kind == _GIF:
            video_writer.write_gif(
                folder / output.name, _pictures(subject, shots, channel, holes), count, size, shots.fps
            )
        elif channel == _RAW_DEPTH:
            write_raw_depth(folder, names[1:], holes.watching(subject.model), shots.viewpoints)
        else:
            write_pictures(folder, names, _pictures(subject, shots, channel, holes))
    run = subject.run.name if subject.run else None
    return RenderResult(run, str(path), channel, output, count, *size, shots.fps, holes.mean)


def _kind_of_output(output: str | Path | None, route: Route, channel: str) -> str:
    kind = _FOLDER if route.path in SPLITS or channel == _RAW_DEPTH else _MP4
    if output is not None:
        suffix = Path(output).suffix.lower()
        kind = suffix if suffix in (_MP4, _GIF, _JSON) else _FOLDER
        if kind == _FOLDER and re.fullmatch(r"\.[a-z][a-z0-9]{2,3}", suffix) and not Path(output).is_dir():
            raise NvsError(
                f"Cannot render to a {suffix} file. Give -o a name ending in .mp4, .gif or .json, or a folder."
            )
    if channel == _RAW_DEPTH and kind != _FOLDER:
        raise NvsError(f"--channel {channel} writes an array for each frame. Give -o a folder, or use --channel depth.")
    if (
        (route.dataparser is not None or route.path_frame not in (None, "project"))
        and not route.is_file
        and kind != _JSON
    ):
        raise NvsError(
            "--dataparser and --path-frame describe a path file. Name one with --path, or write one with -o."
        )
    return kind


def _at_one_size(shots: Shots, longest: int | None) -> Shots:
    usual = typical_camera([viewpoint.camera for viewpoint in shots.viewpoints])
    usual = usual.scaled(min(1, longest / max(usual.width, usual.height))) if longest else usual
    viewpoints = [replace(each, camera=reframed(each.camera, usual.width, usual.height)) for each in shots.viewpoints]
    return replace(shots, viewpoints=viewpoints)


def _pictures(subject: Subject, shots: Shots, channel: str, holes: HoleCounter) -> Iterator[np.ndarray]:
    in_turn = progress.track("Rendering", shots.viewpoints)
    # These are the pictures that `eval` scores, unless an appearance was chosen.
    if subject.run and shots.views and channel == "rgb" and shots.viewpoints[0].appearance is None:
        models = map(as_photographed(subject.run, subject.model), shots.views)
        return (colour_picture(holes.watching(next(models)), viewpoint) for viewpoint in in_turn)
    painter = CHANNELS[channel](holes.watching(subject.model), shots.viewpoints)
    holes.shares.clear()  # of the painter's own look round
    return map(painter, in_turn)


def _folder_content(folder: Path, shots: Shots, channel: str, force: bool) -> tuple[list[str], list[Path]]:
    """The names to write, with raw depth's index first, and the files of an earlier render that are to go."""
    names = [str(PurePosixPath(view.name).with_suffix(".png")) for view in shots.views]
    names = names or frame_names(len(shots.viewpoints))
    if channel == _RAW_DEPTH:
        return [INDEX, *array_names(names)], arrays_in(folder)
    # Frames beyond the last would be read as part of the sequence. Even --force removes only those that were rendered.
    return names, [] if shots.views else [frame for frame in frames_in(folder) if not force or is_render(frame)]


def _as_path(shots: Shots, size: tuple[int, int]) -> CameraPath:
    frames = [Keyframe.of(viewpoint.camera, viewpoint.time) for viewpoint in shots.viewpoints]
    spaced = np.linspace(0, len(frames) - (not shots.loop), _EDITABLE_KEYFRAMES, endpoint=not shots.loop)
    keyframes = shots.keyframes or [frames[index] for index in np.unique(spaced.astype(int))]
    return CameraPath(frames, *size, shots.fps, keyframes, shots.loop)
