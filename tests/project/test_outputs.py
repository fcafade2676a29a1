"""Staging, recording and moving results into place, against kills, readers and other writers."""

import errno
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from nvs.errors import NvsError
from nvs.formats.files import ReplaceError
from nvs.project.outputs import RECORD, OutputExistsError, Outputs
from tests.cli.running import run_python

NAMES = ["a.obj", "a.mtl"]

# Writes two files into OUT/N/, and is killed at its Nth change to the file system, for each N until it finishes.
KILLED = """
import itertools, os, signal, sys
from pathlib import Path
from tests.project.test_outputs import write
for fatal in itertools.count():
    write(folder := Path(sys.argv[1], str(fatal)), "old")
    if not os.fork():
        changes = itertools.count()
        def watch(event, details):
            if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir") and next(changes) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(watch)
        write(folder, f"new {fatal}")
        os._exit(0)
    if not os.wait()[1]:
        break
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "out"


def write(folder, text, meanwhile=lambda: None, root=None, **options):
    outputs = Outputs(folder, [folder / name for name in NAMES], root, **options)
    outputs.check()
    with outputs.staging() as staged:
        for name in NAMES:
            (staged / name).write_text(text)
        meanwhile()


def texts(folder):
    return {path.relative_to(folder).as_posix(): path.is_file() and path.read_text() for path in folder.rglob("*")}


def test_any_history_of_writes_and_edits_follows_the_rule(folder):
    generator, edited = random.Random(0), set()
    write(folder, "first")
    for step in range(80):
        action, name, before = (
            generator.choice(["write", "force", "edit", "delete"]),
            generator.choice(NAMES),
            texts(folder),
        )
        if action == "edit":
            (folder / name).write_text(f"mine {step}")
            edited.add(name)
        elif action == "delete":
            (folder / name).unlink(missing_ok=True)
            edited.discard(name)
        elif edited and action == "write":
            with pytest.raises(OutputExistsError):
                write(folder, str(step))
            assert texts(folder) == before
        else:
            write(folder, str(step), force=action == "force")
            edited.clear()
            assert texts(folder) == dict.fromkeys(NAMES, str(step))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
def test_after_a_kill_at_any_moment_writing_again_works_and_leaves_nothing_behind(folder):
    run_python("-c", KILLED, folder)
    wrecks = list(folder.iterdir())
    assert sum(len(texts(wreck)) > 2 for wreck in wrecks) > 10
    for wreck in wrecks:
        assert {texts(wreck)[name] for name in NAMES} <= {"old", f"new {wreck.name}"}
        write(wreck, "again")
        assert texts(wreck) == dict.fromkeys(NAMES, "again")


def test_a_writer_at_work_is_not_taken_for_a_killed_one(folder):
    write(folder, "outer", meanwhile=lambda: write(folder, "inner"))
    assert texts(folder) == dict.fromkeys(NAMES, "outer")


def test_a_file_system_without_locks_is_written_to_all_the_same(folder, monkeypatch):
    def no_locks(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("filelock.BaseFileLock.acquire", no_locks)
    write(folder, "outer", meanwhile=lambda: write(folder, "inner"))
    assert texts(folder) == dict.fromkeys(NAMES, "outer")


def test_writers_at_once_leave_one_whole_set(folder):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(folder, str(number)), range(12)))
    assert sorted(texts(folder)) == sorted(NAMES) and len(set(texts(folder).values())) == 1


def test_a_file_that_appears_during_the_work_is_kept_and_so_is_the_work(folder):
    with pytest.raises(ReplaceError, match=r"a\.mtl is in the way.*kept in .*a\.new-1"):
        write(folder, "new", meanwhile=lambda: (folder / "a.mtl").write_text("mine"))
    assert texts(folder) == {"a.mtl": "mine", "a.new-1": False, "a.new-1/a.obj": "new", "a.new-1/a.mtl": "new"}


def test_a_file_that_stays_open_elsewhere_costs_no_work(folder, monkeypatch):
    def refused(source, target):
        raise PermissionError(errno.EACCES, "Access is denied")

    write(folder, "old")
    monkeypatch.setattr(Path, "replace", refused)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(ReplaceError, match="another program has it open") as caught:
        write(folder, "new")
    assert texts(caught.value.kept) == dict.fromkeys(NAMES, "new") and texts(folder)["a.obj"] == "old"


def test_a_failure_names_the_file_asked_for_and_leaves_no_folder(folder):
    with pytest.raises(NvsError) as caught, Outputs(folder / "a", [folder / "a/b.spz"], None).staging() as staged:
        raise NvsError(f"Cannot write {staged / 'b.spz'}.")
    assert str(caught.value) == f"Cannot write {folder / 'a/b.spz'}." and not folder.exists()


def test_a_copy_under_another_name_is_the_users_and_an_empty_file_is_nobodys(folder):
    write(folder, "text")
    (folder / "a.obj").rename(folder / "best.obj")
    (folder / "empty.obj").touch()
    assert Outputs(folder, [folder / "best.obj", folder / "empty.obj"], None).in_the_way() == [folder / "best.obj"]


@pytest.mark.skipif(os.name == "nt", reason="it makes links")
def test_links_are_neither_replaced_nor_written_through(folder, tmp_path):
    (root := tmp_path / "project").mkdir()
    (tmp_path / "theirs").write_text("theirs")
    (root / RECORD).symlink_to(tmp_path / "theirs")
    write(folder, "text", root=root)
    (folder / "a.obj").unlink()
    (folder / "a.obj").symlink_to(tmp_path / "theirs")
    with pytest.raises(OutputExistsError):
        write(folder, "text", root=root)
    write(folder, "text", root=root, force=True)
    assert (tmp_path / "theirs").read_text() == "theirs"


def test_old_leftovers_go_from_all_of_a_project_and_fresh_ones_stay(folder):
    old = [
        "renders/.partial-0123456789ab.mp4",
        "renders/a/.partial-0123456789ab/frame.png",
        ".partial-0123456789ab.json",
    ]
    kept = ["renders/.partial-ba9876543210.mp4", "renders/.partial-notes.txt"]
    for name in old + kept:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("half")
    for path in set(folder.rglob("*")) - {folder / kept[0]}:
        os.utime(path, (0, 0))
    write(folder / "exports", "text", root=folder)
    assert set(folder.rglob(".partial-*")) == {folder / name for name in kept}
