"""nvs turns photos into camera poses, a radiance field, novel views and a mesh.

Each command of `nvs` is the function of the same name here, and `load` gives a model to draw from any camera.
They are imported on first use, since most load torch.
"""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

from nvs.errors import NvsError, translate_oom
from nvs.threads import configure_threads
from nvs.version import __version__

__all__ = [
    "Camera",
    "NvsError",
    "Picture",
    "Scene",
    "__version__",
    "demo",
    "eval",
    "export_map",
    "export_mesh",
    "export_points",
    "export_splats",
    "info",
    "load",
    "look_at",
    "methods",
    "pretrain",
    "process",
    "render",
    "run",
    "scale",
    "train",
    "view",
]

configure_threads()

_CLASS_MODULES = {"Camera": "nvs.geometry.camera", "Picture": "nvs.api.load", "Scene": "nvs.api.load"}

if TYPE_CHECKING:
    from nvs.api.demo import demo
    from nvs.api.eval import eval
    from nvs.api.export_map import export_map
    from nvs.api.export_mesh import export_mesh
    from nvs.api.export_points import export_points
    from nvs.api.export_splats import export_splats
    from nvs.api.info import info
    from nvs.api.load import Picture, Scene, load
    from nvs.api.look_at import look_at
    from nvs.api.methods import methods
    from nvs.api.pretrain import pretrain
    from nvs.api.process import process
    from nvs.api.render import render
    from nvs.api.run import run
    from nvs.api.scale import scale
    from nvs.api.train import train
    from nvs.api.view import view
    from nvs.geometry.camera import Camera
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'nvs' has no attribute {name!r}")
        with translate_oom():
            value = getattr(import_module(_CLASS_MODULES.get(name, f"nvs.api.{name}")), name)
        return value if isinstance(value, type) else _public(value)

    @cache
    def _public(function: Callable[..., object]) -> Callable[..., object]:
        """Wrap the function so that it raises NvsError when memory runs out in any library."""
        wrapped = translate_oom()(function)
        wrapped.__module__ = __name__  # where pickle looks for it
        return wrapped

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
