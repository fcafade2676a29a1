"""Dispatch modes that notice, on the CPU, what would go wrong or be slow on a GPU."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class MixedDevicesError(Exception):
    pass


class _OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        devices = {leaf.device.type for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.Tensor)}
        if len(devices) > 1:
            raise MixedDevicesError(f"{operation} mixes {sorted(devices)}: a tensor was made without a device")
        return operation(*arguments, **(options or {}))


@contextmanager
def no_default_device():
    """A tensor made without a device lands on `meta`, and fails when it meets one of the data's, as on a GPU."""
    with torch.device("meta"), _OneDevice():
        yield


class HostWaits(TorchDispatchMode):
    """Lists the operations that need a tensor's values on the host, or that bring values from there."""

    _WAITING = frozenset(
        ["_local_scalar_dense", "equal", "is_nonzero", "lift_fresh", "masked_select", "nonzero", "repeat_interleave"]
    )

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        by_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        sized = (options or {}).get("output_size") is not None
        if by_mask or (name in self._WAITING and not sized):
            self.seen.append(name)
        return operation(*arguments, **(options or {}))
