"""Meshing's use of the other cores changes no result."""

import sys

import numpy as np

from nvs.kernels.cpu.runtime.jit import Kernel
from nvs.meshing import precompile
from tests.meshing.test_stereo import mesh, yard
from tests.support.exact_model import ExactModel


def test_the_surface_does_not_depend_on_the_number_of_threads(tmp_path, threads):
    built = []
    for count in (1, 3):
        threads(count)
        built.append(mesh(tmp_path, yard(), ExactModel(yard().scene), resolution=48))
    np.testing.assert_array_equal(built[0].faces, built[1].faces)
    np.testing.assert_allclose(built[0].vertices, built[1].vertices, atol=1e-5)


def test_the_compiler_meets_every_kernel_of_a_textured_mesh(monkeypatch):
    called, call = set(), Kernel.__call__
    monkeypatch.setattr(
        Kernel, "__call__", lambda self, *given, jobs: called.add(self) or call(self, *given, jobs=jobs)
    )
    precompile.mesh_a_square()
    modules = [module for name, module in sys.modules.items() if name.startswith(("nvs.meshing", "nvs.models.mesh_"))]
    kernels = {each: name for module in modules for name, each in vars(module).items() if isinstance(each, Kernel)}
    assert len(kernels) > 20 and [name for each, name in kernels.items() if each not in called] == []
