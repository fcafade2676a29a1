"""Depth for other programs: a folder of .npy arrays, with their cameras in cameras.json."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from nvs import progress
from nvs.formats.camera_path import is_marked, write_marked
from nvs.formats.files import atomic_write, read_json
from nvs.models.base import Model, Viewpoint
from nvs.rendering.survey import surface_depth

INDEX = "cameras.json"


def array_names(pictures: Sequence[str]) -> list[str]:
    return [str(PurePosixPath(name).with_suffix(".npy")) for name in pictures]


def write_raw_depth(folder: Path, names: Sequence[str], model: Model, viewpoints: Sequence[Viewpoint]) -> None:
    """Each array is float32 [H, W], in the scene's units along the optical axis, and 0 where there is no surface."""
    for name, viewpoint in zip(names, progress.track("Rendering", viewpoints), strict=True):
        depth = surface_depth(model.render(viewpoint, geometry=True), faint=False)
        with atomic_write(folder / name) as temporary:
            np.save(temporary, depth.float().cpu().numpy())
    write_marked(folder / INDEX, {"camera_model": "PINHOLE", "frames": list(map(_frame, names, viewpoints))})


def _frame(name: str, viewpoint: Viewpoint) -> dict[str, Any]:
    """With the keys of nerfstudio's transforms.json."""
    camera = viewpoint.camera
    lens = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy}
    size = {"w": int(camera.width), "h": int(camera.height)}
    return {"depth_file_path": name, **size, **lens, "transform_matrix": camera.pose.tolist()}


def arrays_in(folder: Path) -> list[Path]:
    """Those that its index lists. They are looked for in the folder, so an edited index cannot name other files."""
    if not is_marked(folder / INDEX):
        return []
    try:
        names = {frame["depth_file_path"] for frame in read_json(folder / INDEX)["frames"]}
    except (KeyError, TypeError):
        return []
    return sorted(path for path in folder.rglob("*.npy") if path.relative_to(folder).as_posix() in names)
