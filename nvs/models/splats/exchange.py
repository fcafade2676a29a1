"""Between a model and the plain splats that files hold."""

from typing import Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from nvs.formats.splats.values import Splats
from nvs.models.interface import Colour
from nvs.models.splats.model import SplatModel
from nvs.models.splats.table import pack, unpack


@runtime_checkable
class MadeOfSplats(Protocol):
    """A model that a splat file can hold."""

    table: Tensor  # see nvs.kernels.splat_layout
    near: float
    background: Colour


def splats_of(model: MadeOfSplats) -> Splats:
    """Those that can be seen, in the project frame."""
    arrays = {name: values.cpu().numpy() for name, values in unpack(model.table).items()}
    return Splats(**arrays | {"positions": arrays["positions"].astype(np.float64)}).visible()


def model_of(splats: Splats, near: float, background: Colour, device: torch.device) -> SplatModel:
    tensors = {name: torch.from_numpy(values) for name, values in vars(splats.with_all_terms()).items()}
    return SplatModel(pack(tensors).to(device), near, background)
