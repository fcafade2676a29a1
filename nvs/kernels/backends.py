"""Which kernels serve a tensor."""

from importlib import import_module
from typing import Any

from torch import Tensor


def backend_name(tensor: Tensor) -> str:
    return "cpu" if tensor.device.type == "cpu" else "gpu"


def kernels_for(tensor: Tensor, module: str) -> Any:
    """A module of nvs.kernels.cpu or nvs.kernels.gpu. Imported on first use, so that the CPU needs no Triton."""
    return import_module(f"nvs.kernels.{backend_name(tensor)}.{module}")
