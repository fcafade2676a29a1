"""A disk that refuses a checkpoint, the log or the last save costs no training."""

import errno
import os
import shutil
import signal
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import SafetensorError

import nvs
from nvs.formats import files
from nvs.training import checkpoints, loop
from tests.cli.running import interrupt_training_at
from tests.support.notes import collected_notes

FULL = "I/O error: No space left on device (os error 28)"


@pytest.fixture
def train(trained_project, tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "_RETRY_SECONDS", 0.001)
    options = {"steps": 6, "refine_poses": True, "appearance": False, "device": "cpu"}
    return lambda name: nvs.train(project=trained_project, name=name, **options)


@pytest.fixture
def expected(train):
    return train("whole").model.read_bytes()


def refuse(monkeypatch, is_refused):
    """`is_refused` gets the temporary path of a safetensors file, and whether that is the state."""
    save_file = checkpoints.save_file

    def saving(tensors, path, metadata):
        if is_refused(path, "spent" in tensors):
            raise SafetensorError(FULL)
        save_file(tensors, path, metadata)

    monkeypatch.setattr(checkpoints, "save_file", saving)


def state_of(project, name):
    return next((run.state, run.steps) for run in nvs.info(project=project).project.runs if run.name == name)


def test_training_outlasts_checkpoints_and_a_log_that_cannot_be_written(train, expected, trained_project, monkeypatch):
    write_text = Path.write_text

    def no_log(path, *arguments, **options):
        if path.suffix == ".jsonl":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_text(path, *arguments, **options)

    refuse(monkeypatch, lambda path, is_state: is_state)
    monkeypatch.setattr(Path, "write_text", no_log)
    with collected_notes() as notes:
        assert train("run").model.read_bytes() == expected
    assert [sum(words in note for note in notes) for words in ("without this checkpoint", "the log")] == [1, 1]
    assert state_of(trained_project, "run") == ("finished", 6)


def test_the_last_checkpoints_state_gives_way_to_the_model(train, expected, trained_project, monkeypatch):
    state = trained_project / "runs/run/state.safetensors"
    refuse(monkeypatch, lambda path, is_state: state.exists())
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert train("run").model.read_bytes() == expected


def test_another_disk_takes_what_the_projects_cannot(train, expected, trained_project, tmp_path, monkeypatch):
    folder = trained_project / "runs/run"
    refuse(monkeypatch, lambda path, _: path.parent == folder and (folder / "model.safetensors").exists())
    with pytest.raises(nvs.NvsError, match=r"No space left.*No training is lost") as raised:
        train("run")
    (spare,) = (tmp_path / "temp").iterdir()
    assert str(spare) in str(raised.value) and state_of(trained_project, "run") == ("unfinished", 1)
    for path in spare.iterdir():
        path.replace(folder / path.name)
    assert (folder / "model.safetensors").read_bytes() == expected
    assert state_of(trained_project, "run") == ("finished", 6)


@pytest.mark.parametrize("reaction", ["makes room", "ctrl-c", "none"])
def test_with_no_room_anywhere_it_waits(train, expected, trained_project, tmp_path, monkeypatch, reaction):
    full = [True]

    def react(note):
        if "Make room now" in note and reaction != "none":
            full.clear() if reaction == "makes room" else signal.raise_signal(signal.SIGINT)

    refuse(monkeypatch, lambda *_: full)
    monkeypatch.setattr(checkpoints, "_WAIT_FACTOR", 0.1 if reaction == "none" else 1e6)
    with collected_notes(react):
        if reaction == "makes room":
            result = train("run")
        else:
            with pytest.raises(nvs.NvsError, match="is lost"):
                train("run")
            full.clear()
            result = nvs.train(project=trained_project, resume=True, device="cpu")
    assert (result.run, result.model.read_bytes()) == ("run", expected)
    assert not list((tmp_path / "temp").iterdir())


def test_an_interrupted_run_keeps_its_model_where_the_state_does_not_fit(train, trained_project, monkeypatch):
    with monkeypatch.context() as patch:
        refuse(patch, lambda path, is_state: is_state)
        interrupt_training_at(patch, 3)
        assert not train("run").finished
    assert state_of(trained_project, "run") == ("unfinished", 4)
    assert nvs.train(project=trained_project, resume=True, device="cpu").steps == 6


def test_a_reader_that_holds_the_files_open_cannot_end_training(train, expected, trained_project, monkeypatch):
    """As on Windows, where such a file cannot be replaced."""
    replace = files.replace_with_retries

    def unless_held(finished, path):
        if path.exists():
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        replace(finished, path)

    monkeypatch.setattr(files, "replace_with_retries", unless_held)
    with pytest.raises(nvs.NvsError, match="kept as"):
        train("run")
    kept = {path.name: path for path in (trained_project / "runs/run").glob("*.new-*")}
    assert set(kept) == {"model.new-1.safetensors", "corrections.new-1.json"}
    assert kept["model.new-1.safetensors"].read_bytes() == expected
