"""What only a real GPU can show: `python -m tests.gpu_check [--project DIR]`, from a checkout. See docs/gpu.md."""

import argparse
import sys
from functools import partial

import torch

import nvs
from nvs.kernels.devices import choose_device, describe_machine
from nvs.project.directory import open_project
from tests.gpu_check.measuring import Sizes
from tests.gpu_check.stages import report, run_stages, stages


def main():
    parser = argparse.ArgumentParser(description="Check the GPU kernels on a real GPU. The project is only read.")
    parser.add_argument("--project", help="a processed project; by default the one that nvs would take")
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"This check needs a GPU. {describe_machine().why_no_gpu} `make test` checks what it can without one.")
    if not arguments.device.startswith("cuda"):
        parser.error("--device must be cuda or cuda:N")
    try:
        root = open_project(arguments.project).root
    except nvs.NvsError as error:
        sys.exit(str(error))

    device = torch.device(arguments.device)
    device = torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    first_use = {"First use, with any compiling": partial(choose_device, arguments.device)}
    outcomes = run_stages(first_use | stages(device, root, Sizes()))
    print(f"\nTo report on this card, paste this block:\n\n{report(device, outcomes)}")
    sys.exit(any(each.error for each in outcomes))


if __name__ == "__main__":
    main()
