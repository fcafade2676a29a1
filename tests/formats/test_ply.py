import numpy as np
import pytest
import trimesh

from nvs.errors import NvsError
from nvs.formats.ply import read_points, write_points

POSITIONS = np.random.default_rng(0).normal(size=(20, 3))
COLORS = np.random.default_rng(1).integers(256, size=(20, 3), dtype=np.uint8)


def test_map_coordinates_reach_another_reader_exactly(tmp_path):
    write_points(tmp_path / "a.ply", POSITIONS + 5e6, COLORS)
    cloud = trimesh.load(tmp_path / "a.ply")
    np.testing.assert_array_equal(cloud.vertices, POSITIONS + 5e6)
    np.testing.assert_array_equal(cloud.colors[:, :3], COLORS)


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_another_writers_clouds_are_read_unless_cut_short(tmp_path, encoding):
    path = tmp_path / "a.ply"
    trimesh.PointCloud(POSITIONS, COLORS).export(path, encoding=encoding)
    positions, colors = read_points(path)
    np.testing.assert_allclose(positions, POSITIONS, atol=1e-6)
    np.testing.assert_array_equal(colors, COLORS)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(NvsError, match="cut short"):
        read_points(path)


def test_an_empty_cloud_stays_empty(tmp_path):
    write_points(tmp_path / "a.ply", POSITIONS[:0], COLORS[:0])
    assert [part.shape for part in read_points(tmp_path / "a.ply")] == [(0, 3), (0, 3)]


def test_a_reader_that_takes_every_position_for_floats_reads_a_projects_points(tmp_path):
    positions = np.vstack([500 * POSITIONS[1:] + 2000, [1e7, 0, 0]])  # in millimetres, with a stray
    write_points(tmp_path / "a.ply", positions, COLORS)
    rows = np.frombuffer((tmp_path / "a.ply").read_bytes().split(b"end_header\n")[1], "(3,)<f4,(3,)u1")
    np.testing.assert_allclose(rows["f0"], positions, rtol=1e-7)
    np.testing.assert_array_equal(rows["f1"], COLORS)


@pytest.mark.parametrize(
    ("kind", "names", "values"),
    [
        ("uchar", "diffuse_red diffuse_green diffuse_blue", "255 51 0"),
        ("ushort", "red green blue", "65535 13107 0"),
        ("float", "r g b", "1 0.2 0"),
        ("float", "red green blue", "255 51 0"),
        ("float", "f_dc_0 f_dc_1 f_dc_2", "1.7725 -1.0635 -1.7725"),
    ],
)
def test_colors_are_found_however_they_are_stored(tmp_path, kind, names, values):
    lines = ["\ufeffply", "format ascii 1.0", "element camera 1", "property float focal", "element vertex 1"]
    lines += [*(f"property double {axis}" for axis in "xyz"), *(f"property {kind} {name}" for name in names.split())]
    (tmp_path / "a.ply").write_bytes("\r\n".join([*lines, "end_header", "50", "", f"1 2 3 {values}"]).encode())
    positions, colors = read_points(tmp_path / "a.ply")
    assert (positions.tolist(), colors.tolist()) == ([[1, 2, 3]], [[255, 51, 0]])
