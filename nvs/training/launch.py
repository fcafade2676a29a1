"""Forming a team: joining the one that torchrun started, or starting one on this machine."""

import atexit
import os
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from nvs import progress
from nvs.distributed import SINGLE_PROCESS, Communicator, RankLost, detecting_lost_ranks
from nvs.errors import NvsError
from nvs.kernels.devices import choose_device
from nvs.subprocesses import last_log_line, module_command

MAX_RANKS = 64  # on one machine

_PATIENCE = timedelta(minutes=10)  # with a rank that says nothing; the leader may be compiling, or saving
_MEETING = timedelta(seconds=30)  # for ranks of one machine, which have all said that they are ready
_PARTING_SECONDS = 5


@contextmanager
def joined(project: Path, device: str, gpus: int | None, kernels: str) -> Iterator[tuple[Communicator, torch.device]]:
    """This process's team and device. With `gpus`, it leads that many ranks, and the others end with the block.

    `kernels` is the group of GPU kernels that must work on the device.
    """
    by_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ
    if by_torchrun and gpus is not None:
        raise NvsError("torchrun has started the processes already. Leave out --gpus.")
    if by_torchrun:
        chosen = device_of_rank(device, kernels)
        if not distributed.is_initialized():  # it stays, since a second one could not meet at the same place
            _meet(None)
            atexit.register(distributed.destroy_process_group)
        yield _team(chosen), chosen
        return
    if gpus is not None and device != "cpu":
        if gpus > (present := torch.cuda.device_count()):
            raise NvsError(
                f"--gpus {gpus} needs that many, and PyTorch finds {present}. "
                "Ask for fewer, or add --device cpu for as many processes on the CPU."
            )
        device = "cuda" if device == "auto" else device
    if gpus is None or gpus == 1:
        yield SINGLE_PROCESS, choose_device(device, [kernels])
    else:
        with _leading(project, device, gpus, kernels) as led:
            yield led


def device_of_rank(name: str, kernels: str) -> torch.device:
    """Each rank of a machine takes the GPU of its own number."""
    if name.startswith("cuda:"):
        raise NvsError(f"Several processes cannot share {name}. Choose their GPUs with CUDA_VISIBLE_DEVICES instead.")
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}", [kernels])
        torch.cuda.set_device(device)
        return device
    return choose_device(name, [kernels])


@contextmanager
def meeting_at(folder: Path, device: torch.device) -> Iterator[Communicator]:
    """For ranks of one machine. A private file, unlike torch's usual server, lets nobody else in."""
    _meet(folder / "store")
    try:
        yield _team(device)
    finally:
        distributed.destroy_process_group()


def _meet(file: Path | None) -> None:
    """Through the file, or else at torchrun's address. torch does not decode a file:// URL, so it gets the store."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        if file is None:
            distributed.init_process_group("gloo", "env://", _PATIENCE, size, rank)
        else:
            store = distributed.FileStore(os.fsencode(file), size)  # type: ignore[arg-type]  # a path need not be UTF-8
            # A roll call first, because a failed init_process_group spoils this process's next one.
            store.set(f"present {rank}", "")
            store.wait([f"present {each}" for each in range(size)], _MEETING)
            distributed.init_process_group("gloo", None, _MEETING, size, rank, store)
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        remedy = "Check their addresses and firewalls." if file is None else "Run the command again."
        raise RankLost(f"The {size} processes could not meet: {cause}. {remedy}") from error


def _team(device: torch.device) -> Communicator:
    with detecting_lost_ranks():
        numbers = distributed.new_group(timeout=_PATIENCE, backend="gloo")  # a caller's default group may be NCCL's
    comm = Communicator(distributed.get_rank(), distributed.get_world_size(), numbers, numbers)
    on_gpus = comm.sum_scalars(device.type == "cuda")[0]
    if 0 < on_gpus < comm.size:
        raise NvsError(f"Only {on_gpus:.0f} of the {comm.size} processes have a GPU. Give each one, or --device cpu.")
    if not on_gpus:
        return comm
    return Communicator(comm.rank, comm.size, numbers, distributed.new_group(timeout=_PATIENCE, backend="nccl"))


@contextmanager
def _leading(project: Path, device: str, size: int, kernels: str) -> Iterator[tuple[Communicator, torch.device]]:
    threads, loopback = torch.get_num_threads(), socket.if_nameindex()[0][1]
    shared = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size))
    shared |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nvs-ranks-")))
        stack.enter_context(_environment(shared | _numbered(0)))
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(max(1, threads // size))
        chosen = device_of_rank(device, kernels)
        with progress.task(f"Starting {size} processes"):
            others = [stack.enter_context(_Follower(rank, project, device, kernels, folder)) for rank in range(1, size)]
            for other in others:
                other.wait_until_ready()
        try:
            with meeting_at(folder, chosen) as comm:
                try:
                    yield comm, chosen
                except BaseException as error:
                    for other in () if isinstance(error, RankLost) else others:
                        other.kill()  # NCCL would wait for them to leave too
                    raise
        except RankLost as error:
            raise RankLost("\n".join([str(error), *filter(None, (other.fate() for other in others))])) from error


def _numbered(rank: int) -> dict[str, str]:
    return dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    theirs = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(theirs)


class _Follower:
    """A process that runs nvs.training.worker."""

    def __init__(self, rank: int, project: Path, device: str, kernels: str, folder: Path) -> None:
        self._rank, self._log = rank, folder / f"{rank}.log"
        command, environment = module_command("nvs.training.worker")
        environment |= _numbered(rank) | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*command, project, device, kernels, folder], env=environment, stdout=subprocess.PIPE, stderr=log
            )

    def __enter__(self) -> "_Follower":
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self.kill()

    def kill(self) -> None:
        self._process.kill()

    def wait_until_ready(self) -> None:
        """Meeting one that has failed already would take all the patience."""
        assert self._process.stdout is not None
        if b"ready" not in (line.strip() for line in self._process.stdout):
            raise NvsError(self.fate() or f"Process {self._rank} did not start.")

    def fate(self) -> str | None:
        """Why it ended, unless that was only because another did."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_PARTING_SECONDS)
        if not (status := self._process.returncode):
            return None
        if status < 0:
            return f"Process {self._rank} was ended by signal {-status}; the system sends 9 when memory runs out."
        return f"Process {self._rank} stopped with status {status}; its last words were: {last_log_line(self._log)}"
