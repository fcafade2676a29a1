import numpy as np
import pytest

from nvs.capture.loaders.source import read_source
from nvs.capture.shots import view_stems
from nvs.errors import NvsError
from tests.capture.datasets import save

GREY = np.full((8, 8, 3), 128, np.uint8)


def test_a_folder_gives_its_own_photos_in_natural_order(tmp_path):
    for name in ["10.JPG", "2.jpeg", "day 2/1.Png", "._2.jpeg", ".cache/a.jpg", "old/images/a.jpg", "masks/2.png"]:
        save(tmp_path / name, GREY)
    save(tmp_path / "target/a.jpg", GREY)
    for name in ["__MACOSX/a.jpg", "day 2/Masks/1.png"]:
        save(tmp_path / name, GREY)
    for name in ["old/nvs.json", "notes.txt", "10.CR2", "2.MOV", "clip.mp4", "alone.nef", "broken.jpg"]:
        (tmp_path / name).write_text("text")
    capture = read_source(tmp_path, [tmp_path / "target"])
    assert [shot.name for shot in capture.shots] == ["2.jpeg", "10.JPG", "day 2/1.Png"]
    assert sorted(capture.left_out) == ["alone.nef", "broken.jpg", "clip.mp4"]


@pytest.mark.parametrize(
    "file, source, message",
    [
        ("notes.txt", ".", "no videos and no JPEG"),
        ("notes.txt", "absent", "does not exist"),
        ("a.jpg", "a.jpg", "single file"),
        ("a.MOV", "a.MOV", "Cannot read the video"),
        ("a.mp4", ".", "Cannot read the video"),
        ("a.HEIC", ".", "damaged"),
        ("poses_bounds.npy", ".", "not a plain NumPy array"),
        ("cameras_sphere.npz", ".", "not a NumPy archive"),
        ("transforms.json", ".", "not valid JSON"),
    ],
)
def test_sources_that_cannot_be_used_say_why(tmp_path, file, source, message):
    (tmp_path / file).write_text("text")
    with pytest.raises(NvsError, match=message):
        read_source(tmp_path / source, [])


def test_names_become_unique_and_stay_inside_the_project():
    names = ["a.jpg", "A.png", "a_2.jpg", "b/a.jpg", "../../up.jpg", "/root.jpg", "C:\\x\x1b\udcff.jpg", "v1.2.jpg"]
    assert view_stems(names) == ["a", "A_3", "a_2", "b/a", "up", "root", "C__x__", "v1.2"]


def test_too_many_photos_are_refused_before_any_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr("nvs.capture.shots.MAX_PHOTOS", 2)
    for number in range(3):
        (tmp_path / f"{number}.jpg").touch()
    with pytest.raises(NvsError, match="the limit is 2"):
        read_source(tmp_path, [])
