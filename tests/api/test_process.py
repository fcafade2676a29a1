import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from nvs.api.process import process
from nvs.capture.pipeline import ProcessOptions, is_processed
from nvs.errors import NvsError
from nvs.project.directory import open_project
from nvs.project.draft import open_draft
from tests.capture.datasets import edit_json, photograph, ring, save, snapshot, write_transforms_scene
from tests.support.notes import collected_notes

FILES = ["nvs.json", "points.ply", "transforms.json", "report.txt", "cameras.png"]


@pytest.fixture
def source(tmp_path):
    return write_transforms_scene(tmp_path / "source")


@pytest.fixture
def other(tmp_path):
    return write_transforms_scene(tmp_path / "other", ring(2), ["0.png", "sub/new.png"])


@pytest.fixture
def root(source, tmp_path):
    return process(source, project=tmp_path / "project").project


def test_the_default_project_is_made_here_and_the_source_is_only_read(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = snapshot(source)
    result = process("source")
    assert (result.project, result.views, result.width, result.height) == (Path("nvs-project"), 4, 64, 48)
    assert sorted(path.name for path in result.project.iterdir()) == sorted(["images", *FILES])
    assert snapshot(source) == before


def test_force_replaces_only_what_nvs_wrote(root, other):
    kept = ["runs/a/model.safetensors", "renders/a.mp4", "exports/a.glb", "notes.txt", "images/mine.png"]
    for name in kept:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("mine")
    edit_json(root / "nvs.json", lambda manifest: manifest["files"].extend([*kept[:4], "images/../../other/0.png"]))
    with pytest.raises(NvsError, match="--force"):
        process(other, project=root)
    process(other, project=root, force=True)
    files = {name for name, content in snapshot(root).items() if content}
    assert files == {*kept, "images/0.png", "images/sub/new.png", *FILES}
    assert (other / "0.png").exists()


def test_force_keeps_a_copy_of_what_was_edited(source, other, root):
    for number, given in enumerate([source, other], 1):
        save(root / "images/1.png", photograph(ring()[3]))
        edit_json(root / "transforms.json", lambda transforms: transforms.update(aabb_scale=4))
        edited = {name: (root / name).read_bytes() for name in ("images/1.png", "transforms.json")}
        with collected_notes() as notes:
            process(given, project=root, force=True)
        folder = root / f"edited-{number}"
        assert {name: content for name, content in snapshot(folder).items() if content} == edited
        assert any("images/1.png and 1 more" in note and str(folder) in note for note in notes)
    process(source, project=root, force=True)
    assert not (root / "edited-3").exists()


def test_a_users_file_is_not_overwritten(root, other):
    save(root / "images/sub/new.png", photograph(ring()[3]))
    before = snapshot(root)
    with pytest.raises(NvsError, match="in the way"):
        process(other, project=root, force=True)
    assert snapshot(root) == before


def test_the_same_source_gives_the_same_cameras_so_runs_stay_valid(source, root):
    digest = open_project(root).cameras_digest
    (root / "nvs.json").write_text("damaged")
    process(source, project=root, force=True)
    assert open_project(root).cameras_digest == digest


def test_other_folders_and_the_source_itself_are_never_written_to(source, other, root, tmp_path):
    before = snapshot(tmp_path)
    for given, target, message in [
        (source, other, "neither a project"),
        (source, source, "neither a project"),
        (source, other / "0.png", "neither a project"),
        (source, other / "0.png/below", "Cannot make the project"),
        (root, root, "would replace"),
        (root / "images", root, "would replace"),
    ]:
        with pytest.raises(NvsError, match=message):
            process(given, project=target, force=True)
    assert snapshot(tmp_path) == before


def test_two_processes_do_not_share_a_project(source, tmp_path):
    with open_draft(tmp_path / "project", "work", force=False), pytest.raises(NvsError, match="Another"):
        process(source, project=tmp_path / "project")


def test_is_processed_follows_content_and_options(source, other, root, tmp_path):
    assert is_processed(shutil.copytree(source, tmp_path / "moved"), root, ProcessOptions())
    assert not is_processed(source, root, ProcessOptions(max_size=32))
    assert not is_processed(
        source, root, ProcessOptions(masks=save(tmp_path / "m/0.png", photograph(ring()[0])).parent)
    )
    assert not is_processed(source, root, ProcessOptions(up="x"))
    assert not is_processed(other, root, ProcessOptions())
    assert not is_processed(source, tmp_path / "absent", ProcessOptions())
    save(source / "images/0.png", photograph(ring()[1]))
    assert not is_processed(source, root, ProcessOptions())


@pytest.mark.parametrize("size", [0, -5, 10**6, 800.5, "800"])
def test_a_bad_size_is_refused(source, tmp_path, size):
    with pytest.raises(NvsError, match="--max-size"):
        process(source, project=tmp_path / "project", max_size=size)


def test_a_project_is_not_replaced_under_a_run_in_training(root, other):
    (root / "runs/busy").mkdir(parents=True)
    with FileLock(root / "runs/busy/.lock"), pytest.raises(NvsError, match="'busy' is being trained"):
        process(other, project=root, force=True)
    assert len(open_project(root).views) == 4


def test_hidden_files_in_a_folder_that_is_no_project_are_left_alone(source, tmp_path):
    mine = save(tmp_path / "folder/.process/a.png", photograph(ring()[0]))
    with pytest.raises(NvsError, match="in the way"):
        process(source, project=tmp_path / "folder", force=True)
    assert mine.exists()
