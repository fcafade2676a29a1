"""Which coordinates a camera path file is in."""

from pathlib import Path

import numpy as np

from nvs import progress
from nvs.errors import NvsError
from nvs.formats.camera_path import read_applied_transform, read_dataparser
from nvs.geometry.poses import transform_points

_OFF_CENTRE = 0.3  # nerfstudio centres its cameras on the origin, and scales them to lie within 1 of it


def file_to_scene(
    path_frame: str | Path, dataparser: str | Path | None, from_source: np.ndarray, photos: np.ndarray | None
) -> np.ndarray:
    """[4, 4] a similarity. `from_source` leads to the scene's frame, in which the photos have the positions [N, 3]."""
    if str(path_frame) in ("project", "source"):
        matrix = from_source if str(path_frame) == "source" else np.eye(4)
    elif Path(path_frame).suffix.lower() == ".json":
        matrix = from_source @ read_applied_transform(Path(path_frame))
    else:
        raise NvsError(f"--path-frame cannot be '{path_frame}'. Give project, source, or the source's transforms.json.")
    if dataparser is None:
        return matrix
    matrix = matrix @ np.linalg.inv(read_dataparser(Path(dataparser)))
    if photos is not None and np.linalg.norm(transform_points(np.linalg.inv(matrix), photos).mean(0)) > _OFF_CENTRE:
        progress.note(
            f"{dataparser} does not centre these photos as nerfstudio would, so the path may be misplaced. If "
            "nerfstudio trained on the source and not on this project, give its transforms.json as --path-frame."
        )
    return matrix
