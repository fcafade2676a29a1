import subprocess
import sys

import pytest

from nvs.api.process import process
from nvs.errors import NvsError
from nvs.project.directory import open_project
from tests.capture.datasets import edit_json, sky_error, write_transforms_scene


@pytest.fixture
def root(tmp_path):
    return process(write_transforms_scene(tmp_path / "source"), project=tmp_path / "project").project


def test_a_project_can_be_moved_and_is_found_from_within(root, tmp_path, monkeypatch):
    monkeypatch.chdir(root.rename(tmp_path / "moved"))
    assert sky_error(open_project())[1] <= 0.51


def test_opening_needs_no_heavy_package(root):
    program = """
import sys
from nvs.project.directory import open_project
open_project(sys.argv[1]).read_points()
print(*sys.modules)
"""
    loaded = subprocess.run(
        [sys.executable, "-c", program, root], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"torch", "pycolmap", "trimesh", "cv2", "scipy"} & set(loaded)


@pytest.mark.parametrize("name", ["nvs.json", "transforms.json", "points.ply", "images/2.png"])
@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": 1, "frames": []}'])
def test_a_missing_or_damaged_file_names_the_remedy(root, name, content):
    (root / name).unlink()
    if content is not None:
        (root / name).write_bytes(content)
    with pytest.raises(NvsError, match="nvs process"):
        project = open_project(root)
        project.read_points()
        project.views[2].read_picture()


def test_a_newer_project_is_neither_opened_nor_replaced(root):
    edit_json(root / "nvs.json", lambda manifest: manifest.update(format=2))
    with pytest.raises(NvsError, match="Upgrade"):
        open_project(root)
    with pytest.raises(NvsError, match="Upgrade"):
        process(root.parent / "source", project=root, force=True)


@pytest.mark.parametrize("key", ["file_path", "mask_path"])
@pytest.mark.parametrize(
    "path", ["images/../../source/images/0.png", "{source}/images/0.png", "..\\source\\images\\0.png"]
)
def test_paths_may_not_lead_outside(root, key, path):
    path = path.format(source=root.parent / "source")
    edit_json(root / "transforms.json", lambda scene: scene["frames"][0].update({key: path}))
    with pytest.raises(NvsError, match="leads outside"):
        open_project(root)


@pytest.mark.skipif(sys.platform == "win32", reason="making links takes a privilege")
def test_links_may_not_lead_outside(root):
    (root / "images/0.png").unlink()
    (root / "images/0.png").symlink_to(root.parent / "source/images/0.png")
    with pytest.raises(NvsError, match="leads outside"):
        open_project(root)
