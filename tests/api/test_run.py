import json
import os
import shutil
from dataclasses import replace

import pytest
import trimesh
from PIL import Image, ImageOps

import nvs
from nvs.meshing.preview import preview_path
from nvs.project.directory import open_project
from tests.cli.running import interrupt_training_at, invoke, suggested
from tests.cli.sources import snapshot

ALL = ["process", "train", "render", "export-mesh"]


@pytest.fixture(autouse=True)
def _short_videos(monkeypatch):
    monkeypatch.setattr("nvs.api.run.render", lambda **arguments: nvs.render(frames=3, **arguments))


def test_only_what_is_missing_is_done(posed_source, trained_project):
    first = nvs.run(posed_source, project=trained_project)
    assert (first.run, first.finished, first.skipped) == ("splat-1", True, ["process", "train"])
    before = snapshot(trained_project)
    assert nvs.run(posed_source, project=trained_project, force=True).skipped == ALL
    assert snapshot(trained_project) == before
    first.mesh.unlink()
    assert nvs.run(posed_source, project=trained_project).skipped == ALL[:3]
    assert snapshot(trained_project) == before


def test_a_new_crop_box_makes_a_new_mesh(posed_source, trained_project):
    whole = trimesh.load_mesh(nvs.run(posed_source, project=trained_project).mesh)
    (trained_project / "crop.json").write_text('{"centre": [0, 0, 0], "size": [1, 1, 9]}')
    again = nvs.run(posed_source, project=trained_project)
    assert again.skipped == ALL[:2] and trimesh.load_mesh(again.mesh).extents[0] < 1.01 < whole.extents[0]


def test_the_object_and_the_scene_have_outputs_of_their_own(posed_source, trained_project, monkeypatch):
    def write(*, output, object, **_):
        output.write_text(str(object))
        preview_path(output).touch()

    for command in ("render", "export_mesh"):
        monkeypatch.setattr(f"nvs.api.run.{command}", write)
    scene, alone = (nvs.run(posed_source, project=trained_project, object=object) for object in (False, True))
    assert (alone.video.name, alone.mesh.name) == ("splat-1-object-orbit.mp4", "splat-1-object.glb")
    assert [each.read_text() for each in (scene.mesh, alone.mesh, alone.video)] == ["False", "True", "True"]
    assert nvs.run(posed_source, project=trained_project, object_weights="weights").mesh == alone.mesh
    command = "run", posed_source, "--object", "-p", trained_project
    assert suggested(invoke(*command).stdout)[0][:2] == ["scale", "--object-height"]
    (trained_project / "scale.json").write_text('{"metres_per_unit": 2}')
    assert nvs.run(posed_source, project=trained_project, object=True).skipped == ALL[:3]
    assert suggested(invoke(*command).stdout)[0][:4] == ["render", "--path", "spiral", "--object"]


def test_a_copy_of_a_project_is_as_done_as_the_original(posed_source, trained_project, tmp_path):
    nvs.run(posed_source, project=trained_project)
    copy = shutil.copytree(trained_project, tmp_path / "copy", copy_function=shutil.copyfile)
    assert nvs.run(posed_source, project=copy).skipped == ALL


@pytest.mark.parametrize("force", [False, True])
def test_an_export_made_otherwise_is_left_and_the_new_one_lies_beside_it(posed_source, trained_project, force):
    mine = nvs.export_mesh(project=trained_project, resolution=32, watertight=True)
    clip = nvs.render(project=trained_project, frames=2)
    before = [path.read_bytes() for path in (mine.output, mine.preview, clip.output)]
    first = nvs.run(posed_source, project=trained_project, force=force)
    assert (first.mesh.name, first.video.name) == ("splat-1.run.glb", "splat-1-orbit.run.mp4")
    assert [path.read_bytes() for path in (mine.output, mine.preview, clip.output)] == before
    assert nvs.run(posed_source, project=trained_project) == replace(first, skipped=ALL)


def test_an_export_made_while_run_is_meshing_is_left_too(posed_source, trained_project, monkeypatch):
    mine = []

    def and_another(**arguments):
        mine.append(nvs.export_mesh(project=trained_project, resolution=32, faces=100).output.read_bytes())
        return nvs.export_mesh(resolution=32, **arguments)

    monkeypatch.setattr("nvs.api.run.export_mesh", and_another)
    assert nvs.run(posed_source, project=trained_project).mesh.name == "splat-1.run.glb"
    assert [(trained_project / "exports/splat-1.glb").read_bytes()] == mine


def test_the_plain_commands_export_is_adopted_and_one_of_another_model_is_made_again(posed_source, trained_project):
    plain = nvs.export_mesh(project=trained_project)
    first = nvs.run(posed_source, project=trained_project)
    mesh = first.mesh.read_bytes()
    assert sorted(plain.output.parent.iterdir()) == [first.mesh, plain.preview]

    other = nvs.train(project=trained_project, steps=60)
    other.model.replace(first.model)
    shutil.rmtree(other.model.parent)
    assert nvs.run(posed_source, project=trained_project).skipped == ALL[:2]
    assert first.mesh.read_bytes() != mesh


def test_a_run_is_kept_only_if_it_is_what_was_asked_for(posed_source, trained_project):
    def run_for(**asked):
        return nvs.run(posed_source, project=trained_project, **asked).run

    assert run_for(steps=60) == "splat-2"
    assert run_for(steps=80) == run_for(holdout=6) == "splat-1"
    assert run_for(steps=60, holdout=4) == "splat-3"
    for options in ({"steps": 0}, {"steps": 1, "sources": 2}):
        nvs.train(project=trained_project, **options)
    assert run_for() == "splat-3"


@pytest.mark.parametrize("receipted", [False, True])
def test_other_pictures_from_the_same_cameras_are_not_taken_as_done(posed_source, trained_project, tmp_path, receipted):
    if receipted:
        nvs.run(posed_source, project=trained_project)
    changed = shutil.copytree(posed_source, tmp_path / posed_source.name)
    with Image.open(changed / "images/01.png") as picture:
        ImageOps.invert(picture).save(changed / "images/01.png")
    before = snapshot(trained_project)
    with pytest.raises(nvs.NvsError, match="--force"):
        nvs.run(changed, project=trained_project)
    assert snapshot(trained_project) == before

    nvs.process(changed, project=trained_project, force=True)
    if receipted:
        os.utime(trained_project / "nvs.json", (0, 0))
    again = nvs.run(changed, project=trained_project, steps=80)
    assert (again.run, again.skipped) == ("splat-2", ["process"])


def test_excluded_photos_are_part_of_what_is_done(posed_source, trained_project):
    words = "run", posed_source, "-p", trained_project, "--exclude", "0[12].png", "--exclude", "03.png", "--json"
    for more in ([], ["--gps"]):
        assert "exists already" in invoke(*words, *more, status=1).stderr
    invoke(*words, "--force", "--steps", 60)
    assert len(open_project(trained_project).views) == 9
    assert json.loads(invoke(*words, "--gps").stdout)["skipped"] == ALL


def test_gps_adds_the_place_to_a_kept_project_and_force_does_not_remake_it(posed_source, trained_project, monkeypatch):
    place = {"latitude": 46.8, "longitude": -92.5, "altitude": None}
    monkeypatch.setattr("nvs.project.directory.Project.in_metres", True)
    monkeypatch.setattr("nvs.capture.pipeline.find_gps_origin", lambda shots, views: place)
    assert nvs.run(posed_source, project=trained_project, gps=True, force=True).skipped == ["train"]
    assert open_project(trained_project).gps_origin == place
    assert nvs.run(posed_source, project=trained_project, gps=True).skipped == ALL


def test_an_interrupted_run_is_resumed_to_the_same_model(posed_source, trained_project, tmp_path, monkeypatch):
    interrupt_training_at(monkeypatch, 30)
    stopped = nvs.run(posed_source, project=tmp_path / "new", steps=80, holdout=6, device="cpu")
    assert (stopped.finished, stopped.video, stopped.mesh) == (False, None, None)
    nvs.render(project=stopped.project, frames=3)  # of the checkpoint, in the very place that `run` writes to
    resumed = nvs.run(posed_source, project=stopped.project, device="cpu")
    assert (resumed.run, resumed.finished, resumed.skipped) == (stopped.run, True, ["process"])
    assert resumed.model.read_bytes() == (trained_project / "runs/splat-1/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "mistake", [{"time": "soon"}, {"time": 5, "steps": 5}, {"steps": 0}, {"holdout": 1}, {"device": "abacus"}]
)
def test_a_mistake_about_training_is_refused_before_processing(posed_source, tmp_path, mistake):
    with pytest.raises(nvs.NvsError):
        nvs.run(posed_source, project=tmp_path / "new", **mistake)
    assert not (tmp_path / "new").exists()
