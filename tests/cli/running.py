"""Running the command line, and pressing Ctrl-C."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from nvs.training import loop
from nvs_cli.main import app

CHECKOUT = Path(__file__).resolve().parents[2]


def invoke(*arguments, status=0):
    """In this process. An exception that the command lets through fails the test."""
    result = CliRunner().invoke(app, [str(word) for word in arguments], prog_name="nvs", catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def start_python(*arguments, **environment):
    paths = {"PYTHONPATH": os.pathsep.join([str(CHECKOUT), str(CHECKOUT / "cli")])}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={name: value for name, value in (os.environ | paths | environment).items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    )


def run_python(*arguments, status=0, **environment):
    """Returns stdout and stderr."""
    with start_python(*arguments, **environment) as child:
        out, err = child.communicate()
    assert child.returncode == status, err
    return out, err


def suggested(output):
    """The arguments of each command that the output suggests."""
    return [shlex.split(line[6:])[1:] for line in output.splitlines() if line.startswith(("Next: ", "  or: "))]


def interrupt_training_at(monkeypatch, number):
    """A real SIGINT during that step. A resumed run starts after it."""
    take_steps = loop.take_steps

    def interrupted(trainer, batch):
        if batch.first.number == number:
            signal.raise_signal(signal.SIGINT)
        return take_steps(trainer, batch)

    monkeypatch.setattr(loop, "take_steps", interrupted)
