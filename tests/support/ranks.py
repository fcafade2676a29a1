"""A program for torchrun: each rank calls nvs.train with each of some options, and notes what it holds at the end.

    torchrun --nproc-per-node 2 -m tests.support.ranks OUT OPTIONS_AS_JSON...

With the option "short_at", rank 1 runs out of memory once, at that step.
"""

import hashlib
import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import distributed

import nvs
from nvs.models.method import StepLoss
from nvs.training import loop


def torchrun(count=2):
    """Python's arguments and environment for that many ranks on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = ["-m", "torch.distributed.run", "--nproc-per-node", count, "--master-addr", "127.0.0.1"]
    return [*arguments, "--master-port", port], {"GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}


def reports(folder):
    """For each set of options, the ranks' reports."""
    return list(zip(*(json.loads(path.read_text()) for path in sorted(folder.glob("rank-*.json"))), strict=True))


def _train(short_at=None, **options):
    trainers, sent, backward, take = [], [], StepLoss.backward, loop.take_steps

    def take_steps(trainer, batch):
        nonlocal short_at
        trainers[:] = [trainer]
        if batch.comm.rank == 1 and batch.first.number == short_at:
            short_at = None
            with mock.patch.object(StepLoss, "backward", lambda loss: (backward(loss), _run_out())):
                return take(trainer, batch)
        return take(trainer, batch)

    def counting(name):
        send = getattr(distributed, name)
        return mock.patch.object(distributed, name, lambda t, *a, **k: sent.append(t.nbytes) or send(t, *a, **k))

    with mock.patch.object(loop, "take_steps", take_steps), counting("broadcast"), counting("all_reduce"):
        result = nvs.train(**options)
    state = trainers[0].state()
    digest = hashlib.sha256(b"".join(state[name].cpu().numpy().tobytes() for name in sorted(state))).hexdigest()
    sizes = {"bytes_a_step": sum(sent) / result.steps, "seconds": result.seconds}
    return {"run": result.run, "digest": digest, "counts": result.counts, **sizes}


def _run_out():
    raise torch.OutOfMemoryError


if __name__ == "__main__":
    found = [_train(**json.loads(options)) for options in sys.argv[2:]]
    Path(sys.argv[1], f"rank-{os.environ['RANK']}.json").write_text(json.dumps(found))
