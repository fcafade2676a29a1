"""What a step of splat training asks of a GPU, counted without one. Prints JSON.

The step runs on the CPU with the GPU's host code, and its kernels are counted instead of run. Bytes are the sizes of
each launch's tensors, once each: that overstates what culling skips, and understates atomics and sorting.
"""

import json
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from nvs.geometry.camera import Camera
from nvs.kernels import backends
from nvs.kernels.gpu import binning
from nvs.kernels.gpu.runtime.jit import Kernel
from nvs.kernels.splat_layout import BLOCK, ROWS
from nvs.models.method import TrainingSet
from nvs.models.splats.method import Splat
from nvs.models.splats.model import SplatModel
from nvs.models.splats.trainer import SplatTrainer
from nvs.project.photos import PhotoCache
from nvs.training.loop import plan_batch, take_steps
from tests.kernels.gpu.watchers import HostWaits

_SPLATS, _PAIRS_EACH, _WIDTH, _HEIGHT = 500_000, 6, 1920, 1080
_FREE = {"empty", "new_empty", "empty_like", "_local_scalar_dense"}  # and views


class _Tally(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def add(self, kind, values):
        tensors = {leaf.data_ptr(): leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}
        self.counts.update({kind: 1, "MB": sum(tensor.nbytes for tensor in tensors.values()) / 1e6})

    def launch(self, kernel, *arguments, programs):
        self.add("Triton launches", arguments)
        if kernel is binning._count_in_view:
            arguments[1].numpy()[:] = np.array([[1], [_PAIRS_EACH]]) * _SPLATS // programs

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **(options or {}))
        if not operation.is_view and operation.overloadpacket.__name__ not in _FREE:
            self.add("torch operations", (arguments, result))
        return result


def count(number):
    picture = np.zeros((_HEIGHT, _WIDTH, 3), np.uint8)
    camera = Camera(_WIDTH, _HEIGHT, 1500, 1500, _WIDTH / 2, _HEIGHT / 2, np.eye(4))
    view = SimpleNamespace(camera=camera, read_picture=lambda: picture, read_mask=lambda: None)
    data = TrainingSet(PhotoCache([view], torch.device("cpu")), np.empty((0, 3)), np.empty((0, 3)), False)
    data.photos.get(0)
    trainer = SplatTrainer(Splat(), data, SplatModel(torch.zeros(_SPLATS // BLOCK, ROWS, BLOCK), 0.1, (0, 0, 0)), True)
    trainer.densify_state.rounds = trainer.config.densify_rounds
    with (
        mock.patch.object(backends, "backend_name", lambda _: "gpu"),
        mock.patch.object(Kernel, "__call__", lambda *arguments, **options: tally.launch(*arguments, **options)),
        HostWaits() as waits,
        _Tally() as tally,
    ):
        take_steps(trainer, plan_batch(0, number, 0.9, 1))
    return dict(tally.counts) | {"waits": len(waits.seen)}


if __name__ == "__main__":
    print(json.dumps({"colour": count(1), "with geometry": count(4)}))
