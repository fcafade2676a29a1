"""What only a real GPU can show: `python -m tests.gpu_check [--project DIR]`, from a checkout. See docs/gpu.md."""

import argparse
import sys
from functools import partial

import torch

import nvs
from nvs.kernels.devices import choose_device, describe_machine
from nvs.project.directory import open_project
from tests.gpu_check.measuring import Sizes
from tests.gpu_check.stages import run_stages, stages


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

    failed = run_stages({"First use, with any compiling": partial(choose_device, arguments.device)})
    device, machine = torch.device(arguments.device), describe_machine()
    print(f"{torch.cuda.get_device_name(device)}, torch {machine.torch_version}, Triton {machine.triton_version}")
    failed += run_stages(stages(device, root, Sizes()))
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}.")
    print("All passed.")


if __name__ == "__main__":
    main()
