"""Launching the ranks of a job: joining those that torchrun started, or starting them on this machine."""

import atexit
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from nvs import progress
from nvs.distributed import SINGLE_PROCESS, Communicator, RankLost, detecting_lost_ranks
from nvs.errors import NvsError, translate_oom
from nvs.kernels.devices import choose_device
from nvs.resources import torchrun_rank
from nvs.subprocesses import last_log_line, module_command

_TIMEOUT = timedelta(minutes=10)  # for a rank that says nothing; the main one may be compiling, or saving
_RENDEZVOUS_TIMEOUT = timedelta(seconds=30)  # for the ranks of one machine, which have all said that they are ready
_EXIT_SECONDS = 5

# The module that each other rank runs, and the folder that it works on. The module calls `serve_as_rank`.
Program = tuple[str, Path]


@contextmanager
def launched(
    program: Program, device: str, gpus: int | None, kernels: str
) -> Iterator[tuple[Communicator, torch.device]]:
    """Yield this process's communicator and device, on which the group of GPU kernels `kernels` must work.

    With `gpus`, this process is the main one of that many ranks, and the others end with the block.
    """
    if torchrun_rank() is not None:
        if gpus is not None:
            raise NvsError("torchrun has started the processes already. Leave out --gpus.")
        chosen = device_of_rank(device, kernels)
        if not distributed.is_initialized():  # the group stays, since a second could not form at the same address
            _init_process_group(None)
            atexit.register(distributed.destroy_process_group)
        yield _communicator(chosen), chosen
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
        yield from _spawn(program, device, gpus, kernels)


def serve_as_rank(join: Callable[[Path, Communicator, torch.device], object]) -> None:
    """Be a rank that `launched` has started: meet the others, and `join` the work on the program's folder."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the main rank too, which stops all of them
    root, device_name, kernels, folder = sys.argv[1:]
    try:
        with translate_oom():
            device = device_of_rank(device_name, kernels)
            os.write(sys.stdout.fileno(), b"ready\n")
            with suppress(RankLost), local_group(Path(folder), device) as comm:
                join(Path(root), comm, device)
    except NvsError as error:
        sys.exit(str(error))


def describe_hardware(device: torch.device, comm: Communicator) -> str:
    threads = torch.get_num_threads()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{threads} CPU thread{'s' * (threads > 1)}"
    return f"on {name}" if comm.size == 1 else f"in {comm.size} processes, each on {name}"


def device_of_rank(name: str, kernels: str) -> torch.device:
    """Each rank takes the GPU of its local rank's number."""
    if name.startswith("cuda:"):
        raise NvsError(f"Several processes cannot share {name}. Choose their GPUs with CUDA_VISIBLE_DEVICES instead.")
    if name == "cuda" or (name == "auto" and torch.cuda.is_available()):
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}", [kernels])
        torch.cuda.set_device(device)
        return device
    return choose_device(name, [kernels])


@contextmanager
def local_group(folder: Path, device: torch.device) -> Iterator[Communicator]:
    """Connect the ranks of one machine through a private file, which lets nobody else in, unlike torch's server."""
    _init_process_group(folder / "store")
    try:
        yield _communicator(device)
    finally:
        distributed.destroy_process_group()


def _init_process_group(file: Path | None) -> None:
    """Rendezvous through the file, or else at torchrun's address. torch does not decode file:// URLs, hence a store."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    try:
        if file is None:
            distributed.init_process_group("gloo", "env://", _TIMEOUT, size, rank)
        else:
            store = distributed.FileStore(os.fsencode(file), size)  # type: ignore[arg-type]  # a path need not be UTF-8
            # Wait for all ranks first, because a failed init_process_group spoils this process's next one.
            store.set(f"present {rank}", "")
            store.wait([f"present {each}" for each in range(size)], _RENDEZVOUS_TIMEOUT)
            distributed.init_process_group("gloo", None, _RENDEZVOUS_TIMEOUT, size, rank, store)
    except (RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        remedy = "Check their addresses and firewalls." if file is None else "Run the command again."
        raise RankLost(f"The {size} processes could not meet: {cause}. {remedy}") from error


def _communicator(device: torch.device) -> Communicator:
    with detecting_lost_ranks():
        gloo = distributed.new_group(timeout=_TIMEOUT, backend="gloo")  # a caller's default group may be NCCL's
    comm = Communicator(distributed.get_rank(), distributed.get_world_size(), gloo, gloo)
    on_gpus = comm.sum_scalars(device.type == "cuda")[0]
    if 0 < on_gpus < comm.size:
        raise NvsError(f"Only {on_gpus:.0f} of the {comm.size} processes have a GPU. Give each one, or --device cpu.")
    if not on_gpus:
        return comm
    return Communicator(comm.rank, comm.size, gloo, distributed.new_group(timeout=_TIMEOUT, backend="nccl"))


def _spawn(program: Program, device: str, size: int, kernels: str) -> Iterator[tuple[Communicator, torch.device]]:
    """The body of `launched` on the main rank of this machine's own job."""
    threads, loopback = torch.get_num_threads(), socket.if_nameindex()[0][1]
    variables = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(size)) | {"RANK": "0", "LOCAL_RANK": "0"}
    variables |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nvs-ranks-")))
        stack.callback(os.environ.update, {name: os.environ[name] for name in variables if name in os.environ})
        for name, value in variables.items():
            os.environ[name] = value
            stack.callback(os.environ.pop, name)
        stack.callback(torch.set_num_threads, threads)
        torch.set_num_threads(max(1, threads // size))
        chosen = device_of_rank(device, kernels)
        with progress.task(f"Starting {size} processes"):
            workers = [_Worker(stack, rank, program, device, kernels, folder) for rank in range(1, size)]
            for worker in workers:
                worker.wait_until_ready()
        try:
            with local_group(folder, chosen) as comm:
                try:
                    yield comm, chosen
                except BaseException as error:
                    for worker in () if isinstance(error, RankLost) else workers:
                        worker.process.kill()  # NCCL would wait for them to leave too
                    raise
        except RankLost as error:
            raise RankLost("\n".join([str(error), *filter(None, (each.failure() for each in workers))])) from error


class _Worker:
    """The process of another rank, which is killed when `stack` closes."""

    def __init__(self, stack: ExitStack, rank: int, program: Program, device: str, kernels: str, folder: Path) -> None:
        self._rank, self._log = rank, folder / f"{rank}.log"
        command, environment = module_command(program[0])
        environment |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": str(torch.get_num_threads())}
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*command, program[1], device, kernels, folder], env=environment, stdout=subprocess.PIPE, stderr=log
            )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

    def wait_until_ready(self) -> None:
        """A rendezvous with a process that has failed already would only end at the timeout."""
        if b"ready" not in (line.strip() for line in self.process.stdout or ()):
            raise NvsError(self.failure() or f"Process {self._rank} did not start.")

    def failure(self) -> str | None:
        """Say why the process ended, unless that was only because another did."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        if not (status := self.process.returncode):
            return None
        if status < 0:
            return f"Process {self._rank} was ended by signal {-status}; the system sends 9 when memory runs out."
        return f"Process {self._rank} stopped with status {status}; its last words were: {last_log_line(self._log)}"
