"""What the ranks other than the leader do. `nvs train --gpus` also runs this file as a program."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

import torch

from nvs.distributed import Communicator, RankLost
from nvs.errors import NvsError, translate_oom
from nvs.models.method import Trainer
from nvs.models.registry import make_method
from nvs.project.directory import Project, open_project
from nvs.project.runs import Run, open_run
from nvs.training.checkpoints import load_checkpoint
from nvs.training.launch import device_of_rank, meeting_at
from nvs.training.loop import Outcome, train_run
from nvs.training.session import training_set


def follow(project: Project, comm: Communicator, device: torch.device) -> tuple[Run, Trainer, Outcome]:
    """Wait for the leader to name a run, and train it from its checkpoint."""
    name = comm.announce()
    if not (project.runs_folder / name).is_dir():
        raise NvsError(f"This process cannot see the new run '{name}'. All machines must share the project's folder.")
    run = open_run(project, name)
    with training_set(project, run.config.held_out, device) as data:
        state = load_checkpoint(run, make_method(run.config.method, run.config.settings), data)
        # The gradients and errors that the checkpoint holds count once, on the leader.
        state.camera_optimizer.forget()
        state.photo_errors.sums.zero_()
        return run, state.trainer, train_run(run, state, comm)


def main(project: str, device: str, kernels: str, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the leader too
    try:
        with translate_oom():
            opened, chosen = open_project(project), device_of_rank(device, kernels)
            sys.stdout.write("ready\n")
            sys.stdout.flush()
            with suppress(RankLost), meeting_at(Path(folder), chosen) as comm:
                follow(opened, comm, chosen)
    except NvsError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
