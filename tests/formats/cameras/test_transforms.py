import json

import numpy as np
import pytest

from nvs.errors import NvsError
from nvs.formats.cameras.transforms import read_transforms


def read_frame(folder, top, entry):
    frame = {"file_path": ".\\images\\a.png", "transform_matrix": np.eye(4).tolist(), **entry}
    (folder / "t.json").write_text(json.dumps({**top, "frames": [frame]}))
    return read_transforms(folder / "t.json").frames[0]


@pytest.mark.parametrize(
    "top, entry, focals",
    [
        ({"camera_angle_x": np.pi / 2}, {}, (50, 50)),
        ({"y_fov": 90}, {}, (20, 20)),
        ({"fl_x": 7, "fl_y": 8, "camera_angle_x": 1}, {}, (7, 8)),
        ({"fl_x": 7, "fl_y": 8}, {"camera_angle_x": np.pi / 2}, (50, 50)),
        ({"fl_x": 7}, {"fl_x": None}, (7, 7)),
    ],
)
def test_each_way_of_giving_a_focal_length(tmp_path, top, entry, focals):
    lens = read_frame(tmp_path, top, entry).lens(100, 40)
    np.testing.assert_allclose((lens.fx, lens.fy, lens.cx, lens.cy), (*focals, 50, 20))


def test_paths_splits_and_rounded_poses_are_normalised(tmp_path):
    top = {"fl_x": 1, "val_filenames": ["images/a.png"], "test_filenames": ["./images/a.png"]}
    frame = read_frame(tmp_path, top, {"transform_matrix": [[1.001, 0, 0, 5], [0, 1, 0, 6], [0, 0, 0.999, 7]]})
    assert (frame.file_path, frame.split) == ("images/a.png", "test")
    np.testing.assert_allclose(frame.pose, [[1, 0, 0, 5], [0, 1, 0, 6], [0, 0, 1, 7], [0, 0, 0, 1]])


@pytest.mark.parametrize("top", [{"is_fisheye": True}, {"camera_model": "OPENCV_FISHEYE"}])
def test_a_fisheye_without_coefficients_is_no_pinhole(tmp_path, top):
    lens = read_frame(tmp_path, {"fl_x": 1, **top}, {}).lens(2, 2)
    np.testing.assert_allclose(lens.pixels(np.array([1.0, 0])), (1 + np.pi / 4, 1))


@pytest.mark.parametrize(
    "entry, message",
    [
        ({}, "no focal length"),
        ({"fl_x": "12"}, "must be a number"),
        ({"fl_x": float("nan")}, "must be a number"),
        ({"camera_angle_x": 40}, "cannot be 40"),
        ({"fl_x": 1, "camera_model": "ORTHOPHOTO"}, "ORTHOPHOTO"),
        ({"fl_x": 1, "transform_matrix": np.diag([2, 2, 1, 1]).tolist()}, r"a\.png.*scales"),
        ({"fl_x": 1, "transform_matrix": np.diag([1, np.nan, 1, 1]).tolist()}, r"a\.png.*must be a number"),
        ({"fl_x": 1, "transform_matrix": np.diag([1, 1, -1, 1]).tolist()}, "mirrors"),
        ({"fl_x": 1, "transform_matrix": (np.eye(4) + np.eye(4, k=-3)).tolist()}, "transposed"),
        ({"fl_x": 1, "transform_matrix": [[1, 0], [0]]}, "rows of 4"),
        ({"fl_x": 1, "file_path": 3}, "not text"),
    ],
)
def test_bad_frames_are_refused_with_their_cause(tmp_path, entry, message):
    with pytest.raises(NvsError, match=message):
        read_frame(tmp_path, {}, entry)
