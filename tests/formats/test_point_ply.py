import numpy as np
import pytest
import trimesh

from nvs.errors import NvsError
from nvs.formats.point_ply import read_points, write_points

POSITIONS = np.random.default_rng(0).normal(size=(20, 3))
COLOURS = np.random.default_rng(1).integers(256, size=(20, 3), dtype=np.uint8)


def test_map_coordinates_reach_another_reader_exactly(tmp_path):
    write_points(tmp_path / "a.ply", POSITIONS + 5e6, COLOURS)
    cloud = trimesh.load(tmp_path / "a.ply")
    np.testing.assert_array_equal(cloud.vertices, POSITIONS + 5e6)
    np.testing.assert_array_equal(cloud.colors[:, :3], COLOURS)


@pytest.mark.parametrize("encoding", ["ascii", "binary"])
def test_another_writers_clouds_are_read_unless_cut_short(tmp_path, encoding):
    path = tmp_path / "a.ply"
    trimesh.PointCloud(POSITIONS, COLOURS).export(path, encoding=encoding)
    positions, colours = read_points(path)
    np.testing.assert_allclose(positions, POSITIONS, atol=1e-6)
    np.testing.assert_array_equal(colours, COLOURS)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(NvsError, match="cut short"):
        read_points(path)


def test_an_empty_cloud_stays_empty(tmp_path):
    write_points(tmp_path / "a.ply", POSITIONS[:0], COLOURS[:0])
    assert [part.shape for part in read_points(tmp_path / "a.ply")] == [(0, 3), (0, 3)]
