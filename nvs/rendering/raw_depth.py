"""Depth for other programs: a folder of .npy arrays, with their cameras in cameras.json."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.camera_path import is_marked, write_marked
from nvs.formats.files import read_json
from nvs.models.interface import Model, Viewpoint
from nvs.rendering.folders import move_in
from nvs.rendering.survey import surface_depth

INDEX = "cameras.json"


def write_raw_depth(folder: Path, names: Sequence[str], model: Model, viewpoints: Sequence[Viewpoint]) -> None:
    """Each array is float32 [H, W], in the scene's units along the optical axis, and 0 where there is no surface.

    An array cannot be marked as ours, so only those that the folder's index lists are replaced or removed.
    """
    names = [str(PurePosixPath(name).with_suffix(".npy")) for name in names]
    earlier = _listed(folder)
    for name in (*names, INDEX):
        if (folder / name).exists() and folder / name not in earlier:
            raise NvsError(f"{folder / name} is in the way, and `nvs render` did not write it. Choose another -o.")
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=folder) as staging:
        for name, viewpoint in zip(names, progress.track("Rendering", viewpoints), strict=True):
            Path(staging, name).parent.mkdir(parents=True, exist_ok=True)
            depth = surface_depth(model.render(viewpoint, geometry=True), faint=False)
            np.save(Path(staging, name), depth.float().cpu().numpy())
        write_marked(Path(staging, INDEX), {"camera_model": "PINHOLE", "frames": list(map(_frame, names, viewpoints))})
        move_in(Path(staging), folder, [INDEX, *names], stale=sorted(earlier - {folder / INDEX}))


def _frame(name: str, viewpoint: Viewpoint) -> dict[str, Any]:
    """With the keys of nerfstudio's transforms.json."""
    camera = viewpoint.camera
    lens = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy}
    size = {"w": int(camera.width), "h": int(camera.height)}
    return {"depth_file_path": name, **size, **lens, "transform_matrix": camera.pose.tolist()}


def _listed(folder: Path) -> set[Path]:
    """The index and its arrays. They are looked for in the folder, so that an edited index cannot name other files."""
    if not is_marked(folder / INDEX):
        return set()
    try:
        names = {frame["depth_file_path"] for frame in read_json(folder / INDEX)["frames"]}
    except (KeyError, TypeError):
        return set()
    return {folder / INDEX, *(path for path in folder.rglob("*.npy") if path.relative_to(folder).as_posix() in names)}
