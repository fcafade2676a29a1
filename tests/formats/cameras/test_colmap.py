import numpy as np
import pytest

from nvs.errors import NvsError
from nvs.formats.cameras.colmap import read_model, write_model
from tests.capture.datasets import ask_pycolmap, ring, write_colmap_text

NAMES = ["a b.jpg", "sub/é.jpg", "c.jpg", "d.jpg"]


@pytest.fixture
def text_model(tmp_path):
    return write_colmap_text(tmp_path / "text", ring(), NAMES, k1=0.1)


def check(model):
    images = {image.name: image for image in model.images}
    np.testing.assert_allclose([images[name].pose for name in NAMES], ring(), atol=1e-12)
    first = images[NAMES[0]]
    assert (first.lens.fy, first.lens.cx, first.lens.coefficients) == (60, 32, (0.1,))
    assert first.pixels.tolist() == [[32, 24]]
    assert model.colors[first.point_indices].tolist() == [[10, 20, 30]]
    assert sorted(model.points.tolist()) == [[0, 0, 0], [0.1, 0.2, 0.3]]


@pytest.mark.parametrize("prefix, line_end", [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \n\n")])
def test_text_models_are_read_however_an_editor_saved_them(text_model, prefix, line_end):
    for path in text_model.iterdir():
        lines = filter(None, path.read_text(encoding="utf-8").split("\n"))
        path.write_bytes((prefix + line_end.join(lines)).encode())
    check(read_model(text_model))


def test_binary_models_pass_through_colmap_and_back(text_model, tmp_path):
    write_model(tmp_path / "ours", read_model(text_model))
    (tmp_path / "theirs").mkdir()
    code = """
model = pycolmap.Reconstruction(sys.argv[1])
model.write_binary(sys.argv[2])
answer = {image.name: image.projection_center().tolist() for image in model.images.values()}
"""
    centres = ask_pycolmap(code, tmp_path / "ours", tmp_path / "theirs")
    np.testing.assert_allclose([centres[name] for name in NAMES], np.array(ring())[:, :3, 3], atol=1e-12)
    check(read_model(tmp_path / "theirs"))


@pytest.mark.parametrize("part", ["cameras.bin", "images.bin", "points3D.bin"])
def test_a_file_cut_anywhere_is_refused_by_name(text_model, tmp_path, part):
    write_model(tmp_path, read_model(text_model))
    content = (tmp_path / part).read_bytes()
    for length in range(0, len(content), 7):
        (tmp_path / part).write_bytes(content[:length])
        with pytest.raises(NvsError, match=part):
            read_model(tmp_path)


@pytest.mark.parametrize(
    "camera, message",
    [
        ("7 CYLINDER 64 32 64 32", "unknown"),
        ("7 PINHOLE 64 48 60 32 24", "takes 4 parameters"),
        ("# cameras\n7 PINHOLE 64 48 60,5 60 32 24", "line 2.*60,5"),
        ("8 PINHOLE 64 48 60 60 32 24", "camera 7"),
    ],
)
def test_unusable_cameras_are_refused(text_model, camera, message):
    (text_model / "cameras.txt").write_text(camera)
    with pytest.raises(NvsError, match=message):
        read_model(text_model)
