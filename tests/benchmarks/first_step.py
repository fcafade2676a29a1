"""Run the command line, and print the clock's time when the first step of training is over."""

import os
import time

import nvs
from nvs_cli.main import main


def train_one_step(**options):
    from nvs.api.train import train
    from nvs.training import loop

    take_steps = loop.take_steps

    def take_one_step(learner, batch):
        take_steps(learner, batch)[0].total.item()
        print(time.time(), flush=True)
        os._exit(0)

    loop.take_steps = take_one_step
    train(**options)


if __name__ == "__main__":
    nvs.train = train_one_step
    main()
