"""The program that `nvs train --gpus` starts for each rank other than the main one."""

import signal
import sys
from contextlib import suppress
from pathlib import Path

from nvs.distributed import RankLost
from nvs.errors import NvsError, translate_oom
from nvs.project.directory import open_project
from nvs.training.launch import device_of_rank, local_group
from nvs.training.session import join


def main(root: str, device_name: str, kernels: str, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the main rank too, which stops all of them
    try:
        with translate_oom():
            project, device = open_project(root), device_of_rank(device_name, kernels)
            sys.stdout.write("ready\n")
            sys.stdout.flush()
            with suppress(RankLost), local_group(Path(folder), device) as comm:
                join(project, comm, device)
    except NvsError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
