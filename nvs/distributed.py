"""Collective operations among the processes, or ranks, that train one model by data parallelism (docs/scaling.md).

Only this file and training/launch.py use torch.distributed. All ranks must call a communicator's methods in the same
order. In a single process they cost nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from nvs.errors import NvsError, is_out_of_memory

_MAX_TEXT_BYTES = 1024


class RankLost(NvsError):
    """Another rank has ended, or cannot be reached."""


@dataclass(frozen=True)
class Communicator:
    rank: int = 0
    size: int = 1
    scalar_group: "distributed.ProcessGroup | None" = None  # gloo, which notices a lost rank where NCCL would wait
    tensor_group: "distributed.ProcessGroup | None" = None  # NCCL on GPUs

    @property
    def is_main(self) -> bool:
        """The main rank keeps the time, and writes the files."""
        return self.rank == 0

    def sum_scalars(self, *values: float) -> list[float]:
        return self._reduce_scalars(values, distributed.ReduceOp.SUM) if self.size > 1 else list(values)

    def min_scalar(self, value: int) -> int:
        return int(self._reduce_scalars([value], distributed.ReduceOp.MIN)[0]) if self.size > 1 else value

    def barrier(self) -> None:
        self.sum_scalars(0)

    def broadcast_text(self, text: str = "") -> str:
        """Return the main rank's `text`."""
        padded = (text.encode() if self.is_main else b"").ljust(_MAX_TEXT_BYTES, b"\0")
        return bytes(map(int, self.sum_scalars(*padded))).rstrip(b"\0").decode()

    def broadcast(self, *tensors: Tensor) -> None:
        """Overwrite each tensor with the main rank's."""
        with detecting_lost_ranks():
            for tensor in tensors if self.size > 1 else ():
                distributed.broadcast(tensor.detach(), 0, self.tensor_group)

    def all_gather(self, local: Sequence[Tensor], count: int, like: Tensor) -> list[Tensor]:
        """Return `count` tensors [rows, ...] that the ranks hold round-robin. Each of their rows is `like` this one."""
        if self.size == 1:
            return list(local)
        lengths = [0] * count
        lengths[self.rank :: self.size] = map(len, local)
        rows = self.sum_scalars(*lengths)
        with self.sharing_oom():
            parts = [
                local[index // self.size] if index % self.size == self.rank else like.new_empty(int(each), *like.shape)
                for index, each in enumerate(rows)
            ]
        with detecting_lost_ranks():
            transfers = [
                distributed.broadcast(part, index % self.size, self.tensor_group, async_op=True)
                for index, part in enumerate(parts)
                if len(part)
            ]
            for transfer in transfers:
                transfer.wait()
        return parts

    def all_reduce(self, dense: Sequence[Tensor], sparse: Sequence[Tensor] = ()) -> None:
        """Sum each tensor over the ranks, in place. Of `sparse` ones [rows, C], rows that are all zero are not sent."""
        if self.size == 1:
            return
        with self.sharing_oom():
            masks = [values.any(1).to(torch.uint8) for values in sparse]
        with detecting_lost_ranks():
            for mask in masks:
                distributed.all_reduce(mask, distributed.ReduceOp.MAX, self.tensor_group)
        with self.sharing_oom():
            rows = [mask.nonzero()[:, 0] for mask in masks]
            parts = [*dense, *(values.index_select(0, some) for values, some in zip(sparse, rows, strict=True))]
            message = torch.cat([part.flatten() for part in parts])
        with detecting_lost_ranks():
            distributed.all_reduce(message, group=self.tensor_group)
        sums = message.split([part.numel() for part in parts])
        for values, total in zip(dense, sums, strict=False):
            values.copy_(total.view_as(values))
        for values, some, total in zip(sparse, rows, sums[len(dense) :], strict=True):
            values.index_copy_(0, some, total.view(-1, values.shape[1]))

    @contextmanager
    def sharing_oom(self) -> Iterator[None]:
        """If any rank runs out of memory in the block, all raise MemoryError. The block must not communicate."""
        ran_out = False
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            ran_out = True
        if self.sum_scalars(ran_out)[0]:
            raise MemoryError

    def _reduce_scalars(self, values: Sequence[float], operation: "distributed.ReduceOp.RedOpType") -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        with detecting_lost_ranks():
            distributed.all_reduce(tensor, operation, self.scalar_group)
        return tensor.tolist()


SINGLE_PROCESS = Communicator()


@contextmanager
def detecting_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # gloo raises no narrower kind
        raise RankLost("Another process of this job has ended, or cannot be reached.") from error
