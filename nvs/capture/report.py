"""What `process` tells about its work: report.txt, and a picture of the cameras and points."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nvs.capture.shots import Capture
from nvs.geometry.camera import Camera

_PANEL = 640  # pixels
_PAPER, _INK, _CAMERA = (38, 40, 46), (235, 235, 235), (255, 160, 40)
_MOST_POINTS = 100_000
_HEADING = f"{'features':>10}{'error':>10}{'agreement':>10}{'from GPS':>10}  picture"
_LEGENDS = (
    (
        "The source's cameras were held against the pictures. For each: its matched features, their median distance",
        "from the epipolar lines, and the share that fit. A picture without figures matched no other, so is unchecked.",
    ),
    (
        "For each camera: the points that it sees, their mean reprojection error, the share of its matches with other",
        "photos that its pose explains, and its distance from its GPS fix.",
    ),
)
# A title, and the project's axes that point right, up and at the viewer.
_SIGHTS = (
    ("from above: +X is right, +Y is up", np.eye(3)),
    ("from the front: +X is right, +Z is up", np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])),
    ("from the right: +Y is right, +Z is up", np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])),
)


@dataclass(frozen=True)
class CameraFigures:
    """How well one picture's camera is supported. None stands for what could not be measured."""

    features: int | None = None
    error: float | None = None  # pixels
    agreement: float | None = None  # 0 to 1
    gps_miss: float | None = None  # metres
    placed_again: bool = False


def by_reason(left_out: dict[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in left_out.items():
        names[reason].append(name)
    return names


def report_text(capture: Capture, figures: dict[str, CameraFigures]) -> str:
    lines = [f"Pictures used: {len(capture.shots)}", f"Files left out: {len(capture.left_out)}"]
    for heading, reasons in (
        ("Left out because", capture.left_out),
        ("Passed over because", capture.passed_over),
        ("Read for", capture.used),
    ):
        for reason, names in by_reason(reasons).items():
            lines += ["", f"{heading} {reason}:", *(f"    {name}" for name in names)]
    lines += ["", *(_LEGENDS[capture.estimated is not None] if capture.has_poses else ()), _HEADING]
    lines += [_row(shot.name, figures.get(shot.name, CameraFigures())) for shot in capture.shots]
    # A name's control characters would act on the terminal that shows the file.
    return "".join("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) + "\n" for line in lines)


def _row(name: str, figures: CameraFigures) -> str:
    cells = zip(astuple(figures), ("{}", "{:.2f} px", "{:.0%}", "{:.1f} m"), strict=False)
    row = "".join(f"{'-' if value is None else form.format(value):>10}" for value, form in cells)
    return f"{row}  {name}{' (placed again)' if figures.placed_again else ''}"


def overview_picture(cameras: Sequence[Camera], points: np.ndarray, colors: np.ndarray, unit: str) -> np.ndarray:
    """uint8 [H, W, 3]: three sights of the project frame at one scale. `unit` names its length."""
    step = len(points) // _MOST_POINTS + 1
    points, colors = points[::step], colors[::step]
    shown = np.vstack(
        [[camera.position for camera in cameras], *([np.quantile(points, (0.05, 0.95), 0)] if len(points) else [])]
    )
    middle, width = (shown.min(0) + shown.max(0)) / 2, 1.25 * float(np.ptp(shown, axis=0).max()) or 1.0
    panels = []
    for title, axes in _SIGHTS:
        to_panel = axes.T * (1, -1, 1) * (_PANEL / width)
        canvas = np.full((_PANEL, _PANEL, 3), _PAPER, np.uint8)
        places = (points - middle) @ to_panel + _PANEL / 2
        order = np.argsort(places[:, 2])
        order = order[np.all((places[order, :2] >= 0) & (places[order, :2] < _PANEL - 1), 1)]
        x, y = places[order, :2].astype(int).T
        for across, down in ((0, 0), (1, 0), (0, 1), (1, 1)):
            canvas[y + down, x + across] = colors[order]
        panel = Image.fromarray(canvas)
        pen, font = ImageDraw.Draw(panel), ImageFont.load_default(15)
        for camera in cameras:
            outline = (_outline(camera, 0.025 * width) - middle) @ to_panel + _PANEL / 2
            pen.line(outline[:, :2].ravel().tolist(), _CAMERA)
        bar = 10 ** float(np.floor(np.log10(width / 2)))
        pen.line([12, _PANEL - 12, 12 + bar * _PANEL / width, _PANEL - 12], _INK, 2)
        pen.text((12, _PANEL - 34), f"{bar:g} {unit.removesuffix('s') if bar == 1 else unit}", _INK, font)
        pen.text((12, 8), title, _INK, font)
        pen.line([0, 0, 0, _PANEL], _INK)
        panels.append(np.asarray(panel))
    return np.hstack(panels)


def _outline(camera: Camera, size: float) -> np.ndarray:
    """[10, 3]: a line that runs along every edge of the camera's pyramid."""
    rays = camera.directions(np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * (camera.width, camera.height))
    corners = np.vstack([np.zeros(3), rays * size / np.linalg.norm(rays, axis=1).max()])
    return camera.position + corners[[1, 0, 2, 1, 4, 0, 3, 4, 3, 2]]
