"""COLMAP models are paired with their own pictures, and their faults cost no more than they must."""

import shutil

import numpy as np
import pytest

from nvs.errors import NvsError
from nvs.formats.ply import write_points
from tests.capture.reading import NAMES, add_model, add_pictures, paths_of, read


def folder_and_distortion(source, root):
    shot = read(source)[0].shots[0]
    return shot.path.parent.relative_to(root).as_posix(), shot.lens.coefficients[0]


def test_each_model_that_convert_py_leaves_gets_its_own_pictures(tmp_path):
    for pictures, model, k1 in ("input", "distorted/sparse/0", -0.2), ("images", "sparse/0", 0):
        add_pictures(tmp_path / pictures)  # of one size, so that only the layout tells them apart
        add_model(tmp_path / model, k1=k1)
    assert folder_and_distortion(tmp_path, tmp_path) == ("images", 0)
    assert "distorted/sparse/0/cameras.txt" in read(tmp_path)[1]
    for given in ("distorted", "distorted/sparse/0"):
        assert folder_and_distortion(tmp_path / given, tmp_path) == ("input", -0.2)
    (tmp_path / "input").rename(tmp_path / ".input")
    with pytest.raises(NvsError, match="undistorted"):
        read(tmp_path / "distorted")
    (tmp_path / ".input").rename(tmp_path / "input")
    shutil.rmtree(tmp_path / "images")
    assert folder_and_distortion(tmp_path, tmp_path) == ("input", -0.2)


def test_an_undistorted_model_is_not_paired_with_originals_of_another_size(tmp_path):
    add_model(tmp_path / "a/sparse/0")
    add_pictures(tmp_path / "a/input", size=(60, 45))
    add_model(tmp_path / "b/dense/0/sparse")
    add_pictures(tmp_path / "b/images", size=(60, 45))
    for source in ("a", "b/dense/0"):
        with pytest.raises(NvsError, match="undistorted"):
            read(tmp_path / source)
    capture, notes = read(tmp_path / "b")
    assert capture.kind == "photos" and "undistorted" in notes


def test_a_dense_workspace_stands_for_the_originals_above_it(tmp_path):
    add_pictures(tmp_path / "images")
    add_pictures(tmp_path / "dense/0/images")
    add_model(tmp_path / "dense/0/sparse")
    assert folder_and_distortion(tmp_path, tmp_path) == ("dense/0/images", 0)


def test_pictures_in_a_folder_of_any_name_are_found_unless_two_fit(tmp_path):
    add_model(tmp_path / "sparse/0")
    add_pictures(tmp_path / "depth")
    add_pictures(tmp_path / "day")
    assert folder_and_distortion(tmp_path, tmp_path) == ("day", 0)
    add_pictures(tmp_path / "night")
    with pytest.raises(NvsError, match=r"any of .*day, .*night"):
        read(tmp_path)


@pytest.mark.parametrize("spelling", ["C:\\Users\\alice\\images\\{}.png", "/home/alice/{}.png", "{}.JPG"])
def test_a_models_names_may_come_from_elsewhere(tmp_path, spelling):
    add_model(tmp_path / "sparse/0", [spelling.format(number) for number in range(5)])
    add_pictures(tmp_path / "images")
    capture, _ = read(tmp_path)
    assert [shot.name for shot in capture.shots] == NAMES and paths_of(capture, tmp_path / "images") == NAMES
    assert [name[:2] for name in capture.left_out] == ["4."]


@pytest.mark.parametrize("word", ["nan", "-nan(ind)", "1.#QNAN", "-1.#IND00", "inf", "1e200"])
@pytest.mark.parametrize("part", ["camera", "pose"])
def test_one_camera_that_is_not_a_number_costs_one_picture(tmp_path, word, part):
    model = add_model(tmp_path / "sparse/0")
    add_pictures(tmp_path / "images")
    with (model / "cameras.txt").open("a") as file:
        file.write(f"8 PINHOLE 64 48 {word} {word} 32 24\n")
    with (model / "points3D.txt").open("a") as file:
        file.write(f"11 {word if word[1] != 'e' else 'nan'} 0 0 1 2 3 0.5\n")
    lines = (model / "images.txt").read_text().splitlines()
    lines[-2] = f"1 1 0 0 0 0 0 {word} 7 3.png" if part == "pose" else "1 1 0 0 0 0 0 3 8 3.png"
    (model / "images.txt").write_text("\n".join(lines))
    capture, _ = read(tmp_path)
    assert (len(capture.shots), list(capture.left_out), len(capture.points)) == (3, ["3.png"], 2)


def test_a_text_model_cut_anywhere_is_refused_or_names_what_it_lost(tmp_path):
    path = add_model(tmp_path / "sparse/0") / "images.txt"
    add_pictures(tmp_path / "images")
    text = "# Number of images: 4, mean observations per image: 0.5\n" + path.read_text()
    outcomes = set()
    line_ends = [index + 1 for index, letter in enumerate(text) if letter == "\n"]
    for length in sorted({*range(text.index("0.png"), text.index("3.png"), 11), *line_ends[2:-2]}):
        path.write_text(text[:length])
        try:
            capture, notes = read(tmp_path)
        except NvsError as error:
            assert "images.txt" in str(error) and "cut short" in str(error)
            outcomes.add("refused")
        else:
            assert sorted([*(shot.name for shot in capture.shots), *capture.left_out]) == NAMES
            assert f"{len(capture.shots)} of the 4" in capture.left_out["3.png"] and "cut short" in notes
            outcomes.add("named")
    assert outcomes == {"refused", "named"}


def test_points_are_taken_from_a_ply_if_the_model_has_none(tmp_path):
    model = add_model(tmp_path / "sparse/0")
    add_pictures(tmp_path / "images")
    write_points(model / "points3D.ply", np.ones((5, 3)), np.zeros((5, 3), np.uint8))
    assert len(read(tmp_path)[0].points) == 2
    (model / "points3D.txt").unlink()
    assert len(read(tmp_path)[0].points) == 5


@pytest.mark.parametrize("size, used", [((64, 48), True), ((60, 45), False)])
def test_masks_of_the_originals_are_not_laid_over_undistorted_pictures(tmp_path, size, used):
    add_model(tmp_path / "sparse/0")
    add_pictures(tmp_path / "images")
    add_pictures(tmp_path / "input", size=(60, 45))
    add_pictures(tmp_path / "masks", size=size)
    capture, notes = read(tmp_path)
    assert bool(capture.shots[0].masks) == used and ("does not fit" in notes) != used
