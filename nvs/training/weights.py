"""A file of pretrained weights is safetensors: a network's tensors, with its method and settings in the metadata."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from nvs.errors import NvsError
from nvs.formats.files import atomic_write
from nvs.formats.typed_json import dataclass_from_json
from nvs.models.feed_forward.method import FeedForwardMethod
from nvs.models.registry import make_method

_HEADER_KEY = "pretrained"  # safetensors writes several keys in a random order, so one holds everything


@dataclass(frozen=True)
class Weights:
    path: Path
    method: FeedForwardMethod
    tensors: dict[str, Tensor]  # on the CPU


@dataclass(frozen=True)
class _Header:
    method: str
    settings: dict


def write_weights(weights: Weights) -> None:
    metadata = {_HEADER_KEY: json.dumps(asdict(_Header(weights.method.name, asdict(weights.method))))}
    with atomic_write(weights.path) as temporary:
        temporary.write_bytes(save(weights.tensors, metadata))


def read_weights(path: Path, method_name: str | None) -> Weights:
    """Refuse a file that is damaged, is not from `nvs pretrain`, or is not for the method that is named."""
    remedy = "Give a file that `nvs pretrain` wrote."
    if not path.is_file():
        raise NvsError(f"There is no file of weights at {path}. {remedy}")
    try:
        with safe_open(path, "pt") as file:
            if (stated := (file.metadata() or {}).get(_HEADER_KEY)) is None:
                raise NvsError(f"{path} does not say which method it is for, so it is not nvs's weights. {remedy}")
            header = dataclass_from_json(_Header, json.loads(stated))
            if method_name not in (None, header.method):
                raise NvsError(f"{path} holds weights of {header.method}, not of {method_name}. Leave out --method.")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        method = make_method(header.method, header.settings)
        if not isinstance(method, FeedForwardMethod) or not all(each.isfinite().all() for each in tensors.values()):
            raise ValueError("they are not the finite weights of a feed-forward method")
        method.load_network(tensors)
    except (SafetensorError, TypeError, ValueError, RecursionError) as error:
        raise NvsError(f"{path} is damaged, or is not a file of weights ({error}). {remedy}") from error
    return Weights(path, method, tensors)
