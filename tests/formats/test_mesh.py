import numpy as np
import pytest
import trimesh

from nvs.formats.mesh import Mesh, write_mesh

BALL = trimesh.creation.icosphere(1)
COLOURS = np.random.default_rng(0).integers(0, 256, (len(BALL.vertices), 3), np.uint8)


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-5, 0), (1e4, 0), (2, (412345.678, 5412345.678, 321))])
def test_another_reader_finds_the_same_triangles(tmp_path, suffix, scale, shift):
    mesh = Mesh(BALL.vertices * scale + shift, BALL.faces, COLOURS)
    write_mesh(tmp_path / f"a{suffix}", mesh)
    read = trimesh.load_mesh(tmp_path / f"a{suffix}", process=False)
    np.testing.assert_allclose(read.triangles, mesh.vertices[mesh.faces], rtol=0, atol=1e-5 * scale)
    if suffix != ".glb":
        np.testing.assert_array_equal(read.visual.vertex_colors[read.faces, :3], COLOURS[mesh.faces])


def test_gltf_colours_are_linear_under_a_plain_white_material(tmp_path):
    write_mesh(tmp_path / "a.glb", Mesh(BALL.vertices, BALL.faces, np.full_like(COLOURS, (255, 128, 10))))
    (read,) = trimesh.load_scene(tmp_path / "a.glb", process=False).geometry.values()
    np.testing.assert_allclose(read.visual.vertex_attributes["color"][0], (1, 0.21586, 0.003035), rtol=1e-3)
    assert (read.visual.material.baseColorFactor == 255).all() and read.visual.material.metallicFactor == 0
    np.testing.assert_allclose(read.vertex_normals, BALL.vertices, atol=0.02)
