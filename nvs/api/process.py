"""`nvs.process` turns photos, a video or a posed dataset into a project."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nvs import progress
from nvs.arguments import coerce_arguments
from nvs.capture.pipeline import ProcessOptions, process_source
from nvs.project.directory import locate_project, open_project
from nvs.project.layout import CONTACT_SHEET, OVERVIEW, REPORT


@dataclass(frozen=True)
class ProcessResult:
    project: Path
    kind: str  # photos, video, colmap, transforms, blender, llff, dtu, or the name of an app, such as polycam
    views: int
    has_poses: bool
    points: int
    width: int  # of the largest picture
    height: int
    left_out: dict[str, str]  # a picture's name: why, and what to do
    blurred: list[str]  # the names of pictures that are much softer than the rest; they are kept
    unseen_sides: tuple[str, ...]  # of front, right, back, left and top, if the photos have a subject
    elevations: tuple[float, float] | None  # of the lowest and the highest camera above that subject, in degrees
    reprojection_error: float | None  # the mean in pixels, if nvs found the points
    in_metres: bool  # whether GPS or the source gave the scale
    report: Path
    overview: Path  # a picture of the cameras and points
    contact_sheet: Path | None  # a picture of the masks that `object` made


@coerce_arguments()
def process(
    source: str | Path,
    *,
    project: str | Path | None = None,
    max_size: int = 1600,
    masks: str | Path | None = None,
    object_masks: str | Path | None = None,
    object: bool = False,
    object_weights: str | Path | None = None,
    lens: str | None = None,
    up: str | None = None,
    frames: int | None = None,
    poses: bool = True,
    fov: float | None = None,
    exclude: Sequence[str] | None = None,
    split: str | None = None,
    gps: bool = False,
    force: bool = False,
    device: str = "auto",
) -> ProcessResult:
    """Make a project: upright, undistorted pictures with their cameras, and sparse points.

    Args:
        source: A folder of photos or a video, whose poses are estimated; or a COLMAP model, a transforms.json, a
            Blender, LLFF or DTU scene, or a scanning app's export, whose poses are imported; or a .zip of any of these.
            Missing points are triangulated. It is only read.
        project: The folder to write. By default the current one if it is a project, else ./nvs-project.
        max_size: Larger pictures are shrunk to this many pixels on their long side.
        masks: A folder of masks, named like the pictures, that are black where a picture is to be ignored.
        object_masks: A folder of masks, one for every picture, that are black where there is empty space.
        object: Make such masks with SAM 2.1, for an object on a turntable, or one that was turned over between rounds.
            It needs the extra `object`, and downloads the model once.
        object_weights: A SAM 2's name on the model hub, or a folder that holds it. This implies `object`.
        lens: perspective, fisheye or equirectangular. By default panoramas are recognised, and the rest perspective.
        up: An axis such as "z" or "-y", or a vector such as "0,1,1": in a posed source's frame, else in the one that
            the project gets without it. Or "top" or "back", for that side of the cameras.
        frames: How many to take from a video or a Record3D recording. By default it follows the motion.
        poses: If false, none are estimated or imported: `train` finds them, for photos that all face about one way.
        fov: Then, the degrees that the photos span on their long side. By default, what they or the source say.
        exclude: Pictures to leave out, each by its path, its name in the source or the project, or a wildcard.
        split: dtu-1, dtu-3, dtu-6 or dtu-9: keep so many input views of a DTU scan, and its 25 test views.
        gps: Store the place on Earth, which GPS or map coordinates give. By default only scale and north are kept.
            On a project that exists, this adds the place and changes nothing else.
        force: Replace the pictures and cameras of an existing project. Its runs, renders and exports are kept.
        device: Where to match features. A GPU is used only by pycolmap's CUDA build, and if it fails the CPU goes on.

    Raises:
        NvsError: If the source cannot be used, or the project cannot be written. Where the source is not at fault, and
            after Ctrl-C or a kill, the same call goes on from the last stage that was finished.
    """
    options = ProcessOptions(
        max_size=max_size,
        masks=masks,
        object_masks=object_masks,
        object=object or object_weights is not None,
        object_weights=object_weights,
        lens=lens,
        up=up,
        frames=frames,
        poses=poses,
        fov=fov,
        exclude=exclude,
        split=split,
        gps=gps,
        force=force,
        device=device,
    )
    root = locate_project(project)
    capture = process_source(Path(source), root, options)
    made = open_project(root)
    if gps and made.gps_origin is None and not made.has_map_source:
        progress.note("No place on Earth was stored, since GPS did not give the scale.")
    largest = max((view.camera for view in made.views), key=lambda camera: camera.width * camera.height)
    return ProcessResult(
        project=root,
        kind=capture.kind,
        views=len(made.views),
        has_poses=made.has_poses,
        points=len(made.read_points()[0]),
        width=largest.width,
        height=largest.height,
        left_out=capture.left_out,
        blurred=capture.blurred,
        unseen_sides=capture.coverage.unseen_sides if capture.coverage else (),
        elevations=capture.coverage.elevations if capture.coverage else None,
        reprojection_error=capture.reprojection_error,
        in_metres=made.in_metres or capture.in_metres,
        report=root / REPORT,
        overview=root / OVERVIEW,
        contact_sheet=root / CONTACT_SHEET if options.object else None,
    )
