from pathlib import Path

import pytest

from nvs.errors import NvsError
from nvs.project.views import View, view_named
from tests.support.scenes import facing_cameras

NAMES = "a.jpg", "a.1.png", "a.jpg.png", "left/a.jpg", "Café 12_30.jpg"
VIEWS = [View(name, camera, Path(name)) for name, camera in zip(NAMES, facing_cameras(len(NAMES), 8), strict=True)]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *zip(NAMES, NAMES, strict=True),
        ("a", "a.jpg"),
        ("A.HEIC", "a.jpg"),
        ("a.1", "a.1.png"),
        ("photos/a.jpg", "a.jpg"),
        ("C:\\photos\\Left\\a.dng", "left/a.jpg"),
        ("cafe\u0301 12:30.png", "Café 12_30.jpg"),
    ],
)
def test_a_photo_is_found_by_its_name_in_the_source_or_the_project(given, meant):
    assert view_named(VIEWS, given).name == meant


@pytest.mark.parametrize("given", ["", "b.jpg", "a.2", "left", "left/", "a.jpg/b.jpg"])
def test_another_name_is_refused_with_an_example(given):
    with pytest.raises(NvsError, match=r"no photo called .* such as a\.jpg"):
        view_named(VIEWS, given)
