"""This module reads the cameras.npz of IDR and NeuS, the usual form of the DTU and BlendedMVS datasets."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from zipfile import BadZipFile

import numpy as np
from scipy.linalg import rq

from nvs.errors import NvsError
from nvs.geometry.poses import pose_from_opencv, rigid

CAMERA_FILES = ("cameras.npz", "cameras_sphere.npz")

_MAX_SKEW = 1e-3  # as a fraction of the focal length
_MAX_MATRIX_BYTES = 4096


@dataclass(frozen=True, eq=False)
class Projection:
    intrinsics: tuple[float, float, float, float]  # fx, fy, cx, cy, with pixel centres at +0.5
    pose: np.ndarray  # [4, 4], already with OpenGL axes


def read_projections(path: Path) -> list[Projection | str]:
    """Return, for each world_mat_N, its camera or the reason that it is not valid. At least one is a camera.

    The scale_mat entries only say where the object is, and change no camera.
    """
    matrices: list[np.ndarray] = []
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            while (name := f"world_mat_{len(matrices)}") in archive:
                if archive.zip is None or archive.zip.getinfo(f"{name}.npy").file_size > _MAX_MATRIX_BYTES:
                    raise ValueError(name)
                matrices.append(np.array(archive[name], np.float64))
    except (BadZipFile, ValueError, TypeError, KeyError, EOFError, TokenError, zlib.error) as error:
        raise NvsError(f"{path} is damaged, or is not a NumPy archive of plain matrices. Export it again.") from error
    if not matrices:
        raise NvsError(f'{path} has no "world_mat_0", as IDR and NeuS need. Give the folder of pictures instead.')
    projections = [_projection(matrix, f"world_mat_{number} in {path.name}") for number, matrix in enumerate(matrices)]
    if all(isinstance(projection, str) for projection in projections):
        raise NvsError(f"{path} holds no valid camera; {projections[0]}. Export it again.")
    return projections


def _projection(matrix: np.ndarray, label: str) -> Projection | str:
    """Factor P = K [R | t] by RQ decomposition."""
    if matrix.shape not in ((3, 4), (4, 4)) or not np.isfinite(matrix).all() or np.linalg.cond(matrix[:3, :3]) > 1e10:
        return f"{label} is not a camera's projection matrix"
    matrix = matrix[:3] * np.sign(np.linalg.det(matrix[:3, :3]))  # P is defined only up to a factor
    intrinsics, rotation = rq(matrix[:, :3])
    signs = np.sign(intrinsics.diagonal())
    intrinsics, rotation = intrinsics * signs, rotation * signs[:, None]
    pose = pose_from_opencv(rigid(rotation, np.linalg.solve(intrinsics, matrix[:, 3])))
    (fx, skew, cx), (_, fy, cy), _ = (intrinsics / intrinsics[2, 2]).tolist()
    if abs(skew) > _MAX_SKEW * fx:
        return f"{label} has skewed pixels, which no real camera does"
    return Projection((fx, fy, cx + 0.5, cy + 0.5), pose)  # the format has whole-number pixel centres
