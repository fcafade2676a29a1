"""Projects that several test files share. Each is made once; a test that writes gets a copy."""

import os
import shutil
import signal

import pytest

import nvs
from nvs.resources import usable_cores

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # threads that share a core only wait for each other
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, usable_cores() // int(workers))))
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start out ignoring it


@pytest.fixture(scope="session", autouse=True)
def _own_state_folder(tmp_path_factory):
    """The record of written files is kept there, and tests must not add to the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def posed_source(tmp_path_factory):
    """Twelve small photos of the demo scene, with exact cameras and points on its surface. Read only."""
    from tests.cli.sources import write_posed_source

    return write_posed_source(tmp_path_factory.mktemp("posed") / "scene")


@pytest.fixture(scope="session")
def _trained_original(posed_source, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained") / "project"
    nvs.process(posed_source, project=root)
    nvs.train(project=root, steps=80, holdout=6, device="cpu")
    return root


@pytest.fixture
def trained_project(_trained_original, tmp_path):
    """`posed_source` in tmp_path/nvs-project, with the run splat-1: 80 steps, two views held out."""
    return shutil.copytree(_trained_original, tmp_path / "nvs-project")


@pytest.fixture
def threads():
    """Sets torch's number of threads for one test."""
    import torch

    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
