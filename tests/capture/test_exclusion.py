import numpy as np
import pytest

from nvs.api.process import process
from nvs.capture.pipeline import ProcessOptions, is_processed
from nvs.errors import NvsError
from nvs.project.directory import open_project
from tests.capture.datasets import ring, save, write_transforms_scene

NAMES = ["a.jpg", "a.png", "b [1].png", "c.tif", "x/d.png", "y/d.png"]


@pytest.fixture
def source(tmp_path):
    return write_transforms_scene(tmp_path / "source", ring(6), [f"images/{name}" for name in NAMES])


@pytest.mark.parametrize(
    "patterns, gone",
    [
        (["a.png"], ["a.png"]),
        (["A.JPG", "b [1].png"], ["a.jpg", "b [1].png"]),
        (["a_2.png", "c.png"], ["a.png", "c.tif"]),  # as the project names them
        (["x\\d.png"], ["x/d.png"]),
        (["source/images/y/d.png"], ["y/d.png"]),
        (["d.*"], ["x/d.png", "y/d.png"]),
        ("y/*", ["y/d.png"]),
    ],
)
def test_the_named_pictures_are_left_out(source, tmp_path, monkeypatch, patterns, gone):
    monkeypatch.chdir(tmp_path)
    result = process(source, exclude=patterns)
    assert list(result.left_out) == gone and len(open_project().views) == 6 - len(gone)
    assert is_processed(source, result.project, ProcessOptions(exclude=np.atleast_1d(patterns).tolist()))
    assert not is_processed(source, result.project, ProcessOptions())


@pytest.mark.parametrize("pattern, message", [("e.png", "names no picture"), ("d.png", "could mean"), ("*", "No pic")])
def test_a_name_that_means_none_several_or_all_is_refused(source, tmp_path, pattern, message):
    with pytest.raises(NvsError, match=message):
        process(source, project=tmp_path / "project", exclude=[pattern])


def test_the_mask_of_an_excluded_picture_is_no_error(source, tmp_path):
    for view in open_project(process(source, project=tmp_path / "first").project).views[2:4]:
        save(tmp_path / "masks" / view.name, view.read_picture()[..., 0] > 0)
    assert process(source, project=tmp_path / "project", masks=tmp_path / "masks", exclude=["c.tif"]).views == 5
