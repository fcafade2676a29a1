"""What an interrupted `process` left behind."""

import hashlib

import pytest

from nvs import __version__
from nvs.api.process import process
from nvs.errors import NvsError
from nvs.project.directory import open_project
from nvs.project.draft import Draft
from tests.capture.datasets import edit_json, ring, write_transforms_scene


@pytest.fixture
def source(tmp_path):
    return write_transforms_scene(tmp_path / "source", ring(3), [f"images/{index}.png" for index in range(3)])


def test_stages_of_the_first_release_are_not_taken_up_since_their_cameras_are_unchecked(source, tmp_path, monkeypatch):
    used, publish = [], Draft.publish
    monkeypatch.setattr(Draft, "publish", lambda draft, *rest: (used.append(draft.scratch.name), publish(draft, *rest)))
    digest = open_project(process(source, project=tmp_path / "project").project).manifest["source"]["digest"]
    assert used[0] != hashlib.sha256(ascii([__version__, digest, None, None, 0]).encode()).hexdigest()[:16]


def test_gps_makes_an_unfinished_project_afresh_instead_of_adding_to_it(source, tmp_path):
    project = process(source, project=tmp_path / "project").project
    edit_json(project / "nvs.json", lambda manifest: manifest.update(unfinished=True))
    with pytest.raises(NvsError, match="--gps needs photos with GPS"):
        process(source, project=project, gps=True)
