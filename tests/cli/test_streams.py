"""Hang-ups, and standard streams that are closed or full."""

import json
import os
import signal
from pathlib import Path

import pytest

import nvs
from nvs.training import loop
from tests.cli.running import invoke, run_python, start_python

pytestmark = pytest.mark.skipif(os.name == "nt", reason="these use POSIX signals and devices")

REDIRECTED = """
import os, sys
os.dup2(os.open(sys.argv.pop(1), os.O_WRONLY), 1)
import nvs_cli.__main__
"""


@pytest.fixture
def hang_up_handler():
    """Sets how SIGHUP is handled, whatever the test run inherited."""
    theirs = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, theirs)


@pytest.mark.parametrize(("name", "nohup", "steps"), [("SIGHUP", False, 3), ("SIGTERM", True, 3), ("SIGHUP", True, 6)])
def test_a_signal_saves_the_run_and_nohup_goes_on(trained_project, monkeypatch, hang_up_handler, name, nohup, steps):
    take_steps = loop.take_steps

    def signalled(trainer, batch):
        if batch.first.number == 2:
            signal.raise_signal(getattr(signal, name))
        return take_steps(trainer, batch)

    hang_up_handler(signal.SIG_IGN if nohup else signal.SIG_DFL)
    monkeypatch.setattr(loop, "take_steps", signalled)
    result = invoke("train", "--steps", 6, "--json", status=0 if steps == 6 else 130)
    assert json.loads(result.stdout)["steps"] == nvs.info().project.runs[-1].steps == steps


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM"])
def test_any_other_command_unwinds(monkeypatch, hang_up_handler, name):
    hang_up_handler(signal.SIG_DFL)
    monkeypatch.setattr("nvs.api.info.describe_machine", lambda: signal.raise_signal(getattr(signal, name)))
    assert invoke("info", status=130).stderr == "Interrupted.\n"
    assert signal.getsignal(getattr(signal, name)) == signal.SIG_DFL


def test_training_finishes_after_its_reader_has_left(trained_project):
    with start_python("-m", "nvs_cli", "train", "--steps", 3) as child:
        child.stdout.close()
        child.stderr.close()
        assert child.wait() == 0
    assert [(run.state, run.steps) for run in nvs.info().project.runs] == [("finished", 80), ("finished", 3)]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="this system has no such device")
@pytest.mark.parametrize("option", ["--help", "--version"])
def test_a_full_standard_output_is_one_line(option):
    _, err = run_python("-c", REDIRECTED, "/dev/full", option, status=1)
    assert err.startswith("Error: Cannot write to standard output: No space left") and err.count("\n") == 1
