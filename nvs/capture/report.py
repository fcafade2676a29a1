"""What `process` tells about its work: report.txt, and a picture of the cameras and points."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from nvs.geometry.camera import Camera

_PANEL = 640  # pixels
_PAPER, _INK, _CAMERA = (38, 40, 46), (235, 235, 235), (255, 160, 40)
_MOST_POINTS = 100_000
# A title, and the project's axes that point right, up and at the viewer.
_SIGHTS = (
    ("from above: +X is right, +Y is up", np.eye(3)),
    ("from the front: +X is right, +Z is up", np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])),
    ("from the right: +Y is right, +Z is up", np.array([[0, 1, 0], [0, 0, 1], [1, 0, 0]])),
)


def by_reason(left_out: dict[str, str]) -> dict[str, list[str]]:
    names = defaultdict(list)
    for name, reason in left_out.items():
        names[reason].append(name)
    return names


def report_text(used: int, left_out: dict[str, str]) -> str:
    lines = [f"Pictures used: {used}", f"Files left out: {len(left_out)}"]
    for reason, names in by_reason(left_out).items():
        lines += ["", f"Left out because {reason}:", *(f"    {name}" for name in names)]
    # A name's control characters would act on the terminal that shows the file.
    return "".join("".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) + "\n" for line in lines)


def overview_picture(cameras: Sequence[Camera], points: np.ndarray, colours: np.ndarray, unit: str) -> np.ndarray:
    """uint8 [H, W, 3]: three sights of the project frame at one scale. `unit` names its length."""
    step = len(points) // _MOST_POINTS + 1
    points, colours = points[::step], colours[::step]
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
            canvas[y + down, x + across] = colours[order]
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
