"""The processes, or ranks, that train one model together. Each holds all of it; see docs/scaling.md.

Every method of a team must be called by all its ranks, in the same order. In a team of one they cost nothing.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from nvs.errors import NvsError, is_out_of_memory

_LONGEST_TEXT = 1024  # bytes


class RankLost(NvsError):
    """Another rank has ended, or cannot be reached."""


@dataclass(frozen=True)
class Communicator:
    """Plain numbers travel by gloo, which notices a lost rank at once, where NCCL would wait for it."""

    rank: int = 0
    size: int = 1
    numbers: "distributed.ProcessGroup | None" = None
    tensors: "distributed.ProcessGroup | None" = None

    @property
    def is_main(self) -> bool:
        """The leader keeps the time, and writes the files."""
        return self.rank == 0

    def sum_scalars(self, *values: float) -> list[float]:
        """Each summed over the ranks."""
        return self._combined(values, distributed.ReduceOp.SUM) if self.size > 1 else list(values)

    def min_scalar(self, value: int) -> int:
        return int(self._combined([value], distributed.ReduceOp.MIN)[0]) if self.size > 1 else value

    def wait(self) -> None:
        self.sum_scalars(0)

    def announce(self, text: str = "") -> str:
        """The leader's `text`."""
        padded = (text.encode() if self.is_main else b"").ljust(_LONGEST_TEXT, b"\0")
        return bytes(map(int, self.sum_scalars(*padded))).rstrip(b"\0").decode()

    def broadcast(self, *tensors: Tensor) -> None:
        with detecting_lost_ranks():
            for tensor in tensors if self.size > 1 else ():
                distributed.broadcast(tensor.detach(), 0, self.tensors)

    def all_gather(self, own: Sequence[Tensor], count: int, like: Tensor) -> list[Tensor]:
        """All of `count` tensors [rows, ...] that are dealt out to the ranks in turn. Each row is `like` this."""
        if self.size == 1:
            return list(own)
        lengths = [0] * count
        lengths[self.rank :: self.size] = map(len, own)
        sum_scalars = self.sum_scalars(*lengths)
        with self.sharing_oom():
            parts = [
                own[turn // self.size] if turn % self.size == self.rank else like.new_empty(int(rows), *like.shape)
                for turn, rows in enumerate(sum_scalars)
            ]
        with detecting_lost_ranks():
            sending = [
                distributed.broadcast(part, turn % self.size, self.tensors, async_op=True)
                for turn, part in enumerate(parts)
                if len(part)
            ]
            for transfer in sending:
                transfer.wait()
        return parts

    def all_reduce(self, dense: Sequence[Tensor], sparse: Sequence[Tensor] = ()) -> None:
        """Sum each tensor over the ranks, in place. Of `sparse` ones [rows, C], rows that are zero in all stay home."""
        if self.size == 1:
            return
        with self.sharing_oom():
            marks = [values.any(1).to(torch.uint8) for values in sparse]
        with detecting_lost_ranks():
            for mark in marks:
                distributed.all_reduce(mark, distributed.ReduceOp.MAX, self.tensors)
        with self.sharing_oom():
            rows = [mark.nonzero()[:, 0] for mark in marks]
            parts = [*dense, *(values.index_select(0, some) for values, some in zip(sparse, rows, strict=True))]
            message = torch.cat([part.flatten() for part in parts])
        with detecting_lost_ranks():
            distributed.all_reduce(message, group=self.tensors)
        sums = message.split([part.numel() for part in parts])
        for values, total in zip(dense, sums, strict=False):
            values.copy_(total.view_as(values))
        for values, some, total in zip(sparse, rows, sums[len(dense) :], strict=True):
            values.index_copy_(0, some, total.view(-1, values.shape[1]))

    @contextmanager
    def sharing_oom(self) -> Iterator[None]:
        """If any rank runs out of memory in the block, all do. The block must not call the team."""
        short = False
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            short = True
        if self.sum_scalars(short)[0]:
            raise MemoryError

    def _combined(self, values: Sequence[float], how: "distributed.ReduceOp.RedOpType") -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        with detecting_lost_ranks():
            distributed.all_reduce(tensor, how, self.numbers)
        return tensor.tolist()


SINGLE_PROCESS = Communicator()


@contextmanager
def detecting_lost_ranks() -> Iterator[None]:
    """Report a failed exchange between the ranks as `TeamBroken`."""
    try:
        yield
    except RuntimeError as error:  # gloo raises no narrower kind
        raise RankLost("Another process of this job has ended, or cannot be reached.") from error
