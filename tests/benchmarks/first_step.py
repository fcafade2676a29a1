"""Run `nvs train` on a project, and print the clock's time when its first step is over."""

import os
import sys
import time

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

from nvs.training import loop
from nvs_cli.main import app

take_step = loop.take_step


def take_one_step(learner, step):
    take_step(learner, step).total.item()
    print(time.time(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    loop.take_step = take_one_step
    app(["train", "-p", sys.argv[1], "--device", sys.argv[2]])
