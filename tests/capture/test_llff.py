import io
import pickle

import numpy as np
import pytest

from nvs import progress
from nvs.api.process import process
from nvs.capture.pipeline import ProcessOptions, is_processed
from nvs.errors import NvsError
from nvs.project.directory import open_project
from tests.capture.datasets import (
    FOCAL,
    llff_table,
    photograph,
    random_motion,
    ring,
    save,
    sky_error,
    write_colmap_text,
)

NAMES = ["10.png", "2.PNG", "B.png", "a.png"]  # in the order of the rows
POSES = random_motion(0) @ ring()
TABLE = llff_table(POSES, (256, 192), 4 * FOCAL)


def add_pictures(folder, size=(64, 48)):
    for name, pose in zip(NAMES, POSES, strict=True):
        save(folder / name, photograph(pose, size=size))


@pytest.fixture
def source(tmp_path):
    add_pictures(tmp_path / "source/images_4")
    np.save(tmp_path / "source/poses_bounds.npy", TABLE)
    return tmp_path / "source"


def imported(source, **options):
    return open_project(process(source, project=source.parent / "project", force=True, **options).project)


def bounds(project):
    return {view.name: view.depth_bounds for view in project.views}


@pytest.mark.parametrize("stored", [TABLE, TABLE.astype(">f4"), np.asfortranarray(TABLE)])
def test_reduced_pictures_get_their_own_cameras_and_bounds_and_stand_upright(source, stored):
    np.save(source / "poses_bounds.npy", stored)
    for clutter in ("._10.png", "Thumbs.db"):
        (source / "images_4" / clutter).write_text("text")
    project = imported(source)
    assert project.manifest["source"]["kind"] == "llff"
    assert sky_error(project)[1] <= 0.51
    assert bounds(project) == {name: (1 + row, 10 + row) for row, name in enumerate(NAMES)}
    np.testing.assert_allclose([view.camera.position[2] for view in project.views], 1, atol=0.01)
    assert is_processed(source / "poses_bounds.npy", project.root, ProcessOptions())


def test_the_largest_complete_set_of_pictures_is_used(source):
    for name, size in {"images": (256, 192), "images_128x96": (128, 96), "images_16": (16, 12)}.items():
        add_pictures(source / name, size)
    for spoiled, width in [("images_16", 256), ("images", 128), ("images_128x96", 64)]:
        (source / spoiled / "B.png").unlink()
        assert {view.camera.width for view in imported(source).views} == {width}
    save(source / "images_4/extra.png", photograph(POSES[0]))
    with pytest.raises(NvsError, match=r"4 poses.* 3 in images/.* 5 in images_4/"):
        imported(source)


def test_a_damaged_picture_or_bad_bounds_shift_no_poses(source):
    (source / "images_4/10.png").write_text("text")
    table = TABLE.copy()
    table[1, 15], table[2, 16] = -3, np.nan
    np.save(source / "poses_bounds.npy", table)
    project = imported(source)
    assert bounds(project) == {"2.PNG": None, "B.png": None, "a.png": (4, 13)}
    assert list(project.manifest["left_out"]) == ["10.png"]
    assert sky_error(project)[1] <= 0.51


def test_a_colmap_model_is_preferred_only_if_its_pictures_are_there(source):
    write_colmap_text(source / "sparse/0", POSES, [f"IMG_{name}" for name in NAMES])
    assert imported(source).manifest["source"]["kind"] == "llff"
    save(source / "images/IMG_a.png", photograph(POSES[3]))
    assert imported(source).manifest["source"]["kind"] == "colmap"


def test_masks_beside_the_pictures_mark_what_to_ignore_unless_given_as_object_masks(source):
    for name in NAMES:
        save(source / "masks" / name, np.tile(np.arange(64) < 32, (48, 1)))
    notes, reporter = [], progress.Reporter()
    reporter.note = notes.append
    with progress.reporting_to(reporter):
        project = imported(source)
        assert not project.has_alpha and project.views[0].read_mask().mean() == 0.5
        view = imported(source, object_masks=source / "masks").views[0]
    alpha = view.read_picture()[..., 3]
    assert view.read_mask() is None
    assert (alpha[:, :32].min(), alpha[:, 32:].max()) == (255, 0)
    assert sum("--object-masks" in note for note in notes) == 1


def stored(array, write=np.save):
    write(file := io.BytesIO(), array)
    return file.getvalue()


def with_value(column, value, rows=slice(None)):
    table = TABLE.copy()
    table[rows, column] = value
    return stored(table)


REFUSED = {
    "empty": (b"", "plain NumPy array"),
    "cut short": (stored(TABLE)[:-8], "plain NumPy array"),
    "garbled header": (stored(TABLE).replace(b"17)", b"17("), "plain NumPy array"),
    "huge header": (stored(TABLE).replace(b"(4, 17), }" + b" " * 11, b"(400000000000, 17), }"), "plain NumPy array"),
    "pickle": (pickle.dumps(TABLE), "plain NumPy array"),
    "objects": (stored(TABLE.astype(object)), "plain NumPy array"),
    "archive": (stored(TABLE, np.savez), "plain NumPy array"),
    "text": (stored(TABLE.astype(str)), "17 numbers"),
    "no intrinsics": (stored(TABLE[:, :14]), "17 numbers"),
    "no rows": (stored(TABLE[:0]), "17 numbers"),
    "nan": (with_value(3, np.nan), "row 1.*not a number"),
    "no focal length": (with_value(14, 0), "row 1.*positive"),
    "mirrored": (with_value([0, 5, 10], -TABLE[:, [0, 5, 10]]), "row 1.*mirrors"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_file_is_refused_with_its_fault(source, case):
    content, message = REFUSED[case]
    (source / "poses_bounds.npy").write_bytes(content)
    with pytest.raises(NvsError, match=message):
        imported(source)


def test_one_bad_row_costs_one_picture(source):
    (source / "poses_bounds.npy").write_bytes(with_value(3, np.nan, rows=2))
    project = imported(source)
    assert list(project.manifest["left_out"]) == ["B.png"] and "row 3" in project.manifest["left_out"]["B.png"]
    assert len(project.views) == 3 and sky_error(project)[1] <= 0.51


def test_poses_without_pictures_say_where_to_put_them(source):
    (source / "images_4").rename(source / "photos")
    with pytest.raises(NvsError, match=r"Put them in .*images"):
        imported(source)
