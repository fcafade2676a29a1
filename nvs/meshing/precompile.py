"""This module compiles meshing's kernels in a second process, on a core that the first export would leave idle.

That process takes a tiny mesh through the steps in their usual order, which fills the kernel cache. The export never
waits for it, but compiles whatever it does not find there. A thread would not do, since the compiler holds the GIL.
"""

import os
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import torch

from nvs.geometry.camera import Camera
from nvs.geometry.paths import look_at
from nvs.geometry.selection import EVERYTHING
from nvs.kernels.cpu.runtime.cache import cache_folder
from nvs.kernels.selftest.meshing import run_meshing_kernels
from nvs.meshing.cleanup.finishing import finish_surface
from nvs.meshing.contours import fit_contours
from nvs.meshing.options import MIN_TEXTURE_SIZE, MeshOptions
from nvs.meshing.texturing.baking import ColorBaker
from nvs.meshing.texturing.mesh_renderer import MeshRenderer
from nvs.meshing.texturing.source_images import PhotoSource, SourceImage
from nvs.models.mesh_rasterizer import rasterize
from nvs.project.views import View
from nvs.subprocesses import module_command

_MARKER = "meshing-precompiled"  # in the cache's folder
_SIDE = 32  # of the tiny mesh in vertices, and of its photo in pixels


@contextmanager
def precompiling() -> Iterator[None]:
    """Run the second process during the block, if there is a core for it and none has run for this cache yet."""
    with ExitStack() as stack:
        if torch.get_num_threads() > 1 and (folder := cache_folder()) is not None:
            with suppress(OSError):  # The marker exists, or the cache cannot be written.
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _MARKER).touch(exist_ok=False)
                command, environment = module_command(__name__)
                silent = subprocess.DEVNULL
                process = subprocess.Popen(command, env=environment, stdin=silent, stdout=silent, stderr=silent)
                stack.callback(process.wait)
                stack.callback(process.kill)
        yield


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
    photo = _BlankPhoto(camera := Camera(_SIDE, _SIDE, _SIDE, _SIDE, _SIDE / 2, _SIDE / 2, pose))
    vertices, faces, detail = finish_surface(vertices, faces, 1.0, [camera], MeshOptions(faces=100, textured=True))
    vertices = fit_contours(vertices, faces, photo, EVERYTHING)
    MeshRenderer(ColorBaker(vertices, faces, None, photo).with_texture(MIN_TEXTURE_SIZE, detail)).render(camera)
    rasterize(vertices, faces, camera).interpolate(vertices, faces)


if __name__ == "__main__":
    if hasattr(os, "nice"):
        os.nice(10)
    mesh_a_square()
