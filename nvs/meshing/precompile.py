"""As a program, this takes a tiny mesh through the steps in their usual order, which compiles their kernels."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.selection import EVERYTHING
from nvs.kernels.selftest.meshing import run_meshing_kernels
from nvs.meshing.cleanup.finishing import finish_surface
from nvs.meshing.contours import fit_contours
from nvs.meshing.options import MIN_TEXTURE_SIZE, MeshOptions
from nvs.meshing.texturing.baking import ColorBaker
from nvs.meshing.texturing.mesh_renderer import MeshRenderer
from nvs.meshing.texturing.source_images import PhotoSource, SourceImage, undo_response_in_place
from nvs.models.mesh_rasterizer import rasterize
from nvs.project.views import View

_SIDE = 32  # of the tiny mesh in vertices, and of its photo in pixels


class _BlankPhoto(PhotoSource):
    def __init__(self, camera: Camera) -> None:
        self.views = [View("blank.png", camera, Path())]

    def iterate(self, indices: Sequence[int], scale: float = 1.0) -> Iterator[SourceImage]:
        white = np.ones((_SIDE, _SIDE, 3), np.float32)
        return (
            SourceImage(self.views[index].camera, white, white[..., 0].copy(), white[..., 0] > 0) for index in indices
        )


def mesh_a_square() -> None:
    """Its middle has a hole, so that one is filled."""
    run_meshing_kernels(torch.device("cpu"))
    vertices = np.indices((_SIDE, _SIDE, 1), float).reshape(3, -1).T.copy()
    corners = np.arange(_SIDE**2, dtype=np.int32).reshape(_SIDE, _SIDE)[:-1, :-1].reshape(-1, 1)
    faces = (corners + np.array([0, _SIDE, 1, 1, _SIDE, _SIDE + 1], np.int32)).reshape(-1, 3)
    faces = np.delete(faces, len(faces) // 2, axis=0)
    pose = look_at(np.array([0.0, 0, 2 * _SIDE]), vertices.mean(0))
    focal = float(_SIDE)  # Numba would compile another signature for an int.
    photo = _BlankPhoto(camera := Camera(_SIDE, _SIDE, focal, focal, _SIDE / 2, _SIDE / 2, pose))
    vertices, faces, detail = finish_surface(vertices, faces, 1.0, [camera], MeshOptions(faces=100, textured=True))
    undo_response_in_place(np.ones((3, 1, 1), np.float32), torch.ones(3, 1, 1, device="cpu"), (0, 0, 0))
    vertices = fit_contours(vertices, faces, photo, EVERYTHING)
    MeshRenderer(ColorBaker(vertices, faces, None, photo).with_texture(MIN_TEXTURE_SIZE, detail)).render(camera)
    rasterize(vertices, faces, camera).interpolate(vertices, faces)


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    mesh_a_square()
