"""`nvs.render` renders a video or images of a trained run, or of a splat file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nvs import progress
from nvs.arguments import check_choice, coerce_arguments
from nvs.errors import NvsError
from nvs.evaluation.protocol import as_photographed
from nvs.formats.camera_path import write_camera_path
from nvs.formats.images import video_writer
from nvs.geometry.selection import EVERYTHING
from nvs.meshing.objects.isolation import isolate_object
from nvs.meshing.objects.presentation import choose_subject
from nvs.models.base import WHITE, HoleCounter
from nvs.models.load import load_run
from nvs.project.destinations import check_destination, claim_outputs, staged
from nvs.project.export_frames import choose_selection
from nvs.project.scale import metres_per_unit
from nvs.rendering import writers
from nvs.rendering.background import TRANSPARENT, Background, image_over, parse_background
from nvs.rendering.channels import CHANNELS, color_image
from nvs.rendering.conditions import Times, with_appearances, with_focus, with_times
from nvs.rendering.scene import LoadedScene, check_file_or_run
from nvs.rendering.trajectories import FrameSequence, PathOptions, default_path, plan_frames
from nvs.rendering.writers import FOLDER, GIF, JSON, MP4, RAW_DEPTH
from nvs.training.budget import parse_duration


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
    path: str | Path | None = None,
    output: str | Path | None = None,
    channel: str = "rgb",
    background: str | tuple[float, float, float] | None = None,
    object: bool = False,
    size: tuple[int, int] | None = None,
    frames: int | None = None,
    duration: str | float | None = None,
    fps: float | None = None,
    radius: float | None = None,
    height: float | None = None,
    time: Times = None,
    appearance: str | Sequence[str] | None = None,
    blend: float | None = None,
    focus: float | None = None,
    aperture: float | None = None,
    path_frame: str | Path | None = None,
    dataparser: str | Path | None = None,
    up: str | None = None,
    crop: bool = True,
    force: bool = False,
) -> RenderResult:
    """Render a run, or the splat `file`, along a camera path.

    path        orbit, spiral, interpolate or still; train or test for the photos' own cameras; or a camera_path.json.
                By default interpolate for a walk, and otherwise orbit.
    output      An .mp4 or .gif, a folder for pictures, or a .json to save the path and render nothing. By default
                it lies in the project's renders/, or for a `file` in the current folder.
    channel     rgb, depth, normal or alpha; or raw-depth, for a folder of .npy arrays.
    background  What shows through empty space: a CSS colour such as "white" or "#f4f0e8", (r, g, b) from 0 to 1, or
                "transparent", for PNGs with alpha. By default the model's own, or white for an `object`.
    object      Show only the subject, without what it stands on.
    size        (width, height); by default the photos', or the path file's.
    frames, duration, fps
                Any two set the third. `duration` is seconds, or text such as "90s".
    radius      For orbit and spiral: a factor on the camera's distance from what it looks at.
    height      For those too: how far to raise the camera, as a share of that distance.
    time        In a scene that moves: one time, or (from, to). By default the path's own, or else a sweep of all.
    appearance  For nerf-w: a training photo's name, for its light; or several, to pass from each to the next.
    blend       Stay at this place among those, from 0 at the first to 1 at the last.
    focus       For light-field: the focal plane's distance from the camera plane, in the project's units.
    aperture    For light-field: from 0, a pinhole, to 1, as wide as the camera plane.
    path_frame  The coordinates of the path file: project, source, or the source's transforms.json for those before
                its applied_transform. By default they follow from the path, or from `dataparser`.
    dataparser  nerfstudio's dataparser_transforms.json, which leads from there to the frame of its viewer.
    up          The `file`'s axis that points up, such as "z" or "-y".
    crop        Show only what lies in the project's saved box, and leave out what was erased in the viewer.
    force       Replace files that nvs did not write, or that have been changed since.
    """
    seconds = None if duration is None else parse_duration(duration)
    options = PathOptions(
        "orbit" if path is None else str(path), size, frames, seconds, fps, radius, height, path_frame, dataparser
    )
    check_choice("--channel", channel, [*CHANNELS, RAW_DEPTH])
    check_file_or_run(file, project, run, up)
    backdrop = None if background is None else parse_background(background)
    kind = writers.output_kind(output, options, channel, backdrop == TRANSPARENT)
    if backdrop is not None and (channel != "rgb" or kind == JSON):
        raise NvsError("Only pictures of the channel rgb have a background. Leave out --background.")
    if object and backdrop is None and channel == "rgb":
        backdrop = WHITE  # A field's own is its scene's mean colour.
    if object and file is not None:
        raise NvsError("--object needs a project's photos. Render the project, or export its splats with --object.")
    if appearance and kind == JSON:
        raise NvsError("A path file cannot hold an appearance. Leave out --appearance, and give it when rendering.")
    if (focus, aperture) != (None, None) and kind == JSON:
        raise NvsError("A path file cannot hold --focus or --aperture. Leave them out, and give them when rendering.")
    if file is None:
        loaded, model = load_run(project, run, device)
        selection = choose_selection(loaded.project, None, "upright", crop)
        scene = LoadedScene.of_run(loaded, model)
        if path is None and not object and radius is None and height is None:
            options = replace(options, path=default_path(loaded, selection))
    else:
        scene, selection = LoadedScene.of_file(Path(file), device, up), EVERYTHING
    opened = scene.run.project if scene.run else None
    if output is None:
        stem = scene.name + "-object" * object + f"-{Path(options.path).stem}"
        name = stem + f"-{channel}" * (channel != "rgb") + kind
        output = opened.renders_folder / name if opened else name
    output = Path(output)
    inputs = [file, path if options.is_file else None, path_frame, dataparser]
    claim = partial(claim_outputs, opened, force=force, inputs=inputs)
    check_destination(opened, output, is_folder=kind == FOLDER)
    one_file = None if kind == FOLDER else claim([output])  # a folder's files are known only from the path

    if object and scene.run:
        found, shown = isolate_object(scene.run, scene.model, selection)
    else:
        found, shown = None, scene.model.restricted_to(selection)
    subject = choose_subject(scene, shown, selection, found) if options.loops else None
    sequence = plan_frames(options, scene, video_writer.DEFAULT_GIF_FPS if kind == GIF else None, subject)
    if backdrop is not None and opened and not (object or selection or opened.has_alpha):
        progress.note("The background shows only through empty space. To drop the surroundings, add --object.")
    viewpoints = with_focus(sequence.viewpoints, scene.model, focus, aperture)
    scene = replace(scene, model=shown)
    viewpoints = with_times(viewpoints, scene.model, time)
    viewpoints = with_appearances(viewpoints, scene.run, scene.model, appearance, blend)
    sequence, holes = replace(sequence, viewpoints=viewpoints), HoleCounter()
    if kind != FOLDER and size is None:
        sequence = sequence.at_one_size(video_writer.DEFAULT_GIF_SIDE if kind == GIF else None)
    count, size = len(sequence.viewpoints), sequence.size
    names, stale = writers.folder_content(output, sequence, channel, force) if one_file is None else ([], [])
    with staged(one_file or claim([output / name for name in names], folder=output, stale=stale)) as folder:
        images = partial(_images, scene, sequence, channel, backdrop, holes)
        if kind == JSON:
            write_camera_path(folder / output.name, options.for_file(sequence.as_path(), scene))
        elif kind == MP4:
            size = video_writer.write_video(folder / output.name, images(), size, sequence.fps)
        elif kind == GIF:
            video_writer.write_gif(folder / output.name, images(), count, size, sequence.fps)
        elif channel == RAW_DEPTH:
            metres = metres_per_unit(opened) if opened else None
            writers.write_raw_depth(folder, names[1:], holes.watching(scene.model), sequence.viewpoints, metres)
        else:
            writers.write_images(folder, names, images())
    run = scene.run.name if scene.run else None
    return RenderResult(run, options.path, channel, output, count, *size, sequence.fps, holes.mean)


def _images(
    scene: LoadedScene, sequence: FrameSequence, channel: str, background: Background | None, holes: HoleCounter
) -> Iterator[np.ndarray]:
    viewpoints = progress.track("Rendering", sequence.viewpoints)
    draw = color_image if background is None else partial(image_over, background=background)
    # These are the pictures that `eval` scores, unless an appearance was chosen.
    if scene.run and sequence.views and channel == "rgb" and sequence.viewpoints[0].appearance is None:
        models = map(as_photographed(scene.run, scene.model), sequence.views)
        return (draw(holes.watching(next(models)), viewpoint) for viewpoint in viewpoints)
    if background is not None:
        return map(partial(draw, holes.watching(scene.model)), viewpoints)
    render_channel = CHANNELS[channel](holes.watching(scene.model), sequence.viewpoints)
    holes.shares.clear()  # The depth channel has rendered a few frames to find its scale.
    return map(render_channel, viewpoints)
