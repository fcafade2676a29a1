import numpy as np
import pytest
import trimesh

from nvs.formats.meshes.io import MESH_FORMATS
from nvs.formats.meshes.mesh import Mesh, Texture
from tests.viewer.test_mesh_files import parts

BALL = trimesh.creation.icosphere(1)
COLORS = np.random.default_rng(0).integers(0, 256, (len(BALL.vertices), 3), np.uint8)


def write_mesh(path, mesh):
    MESH_FORMATS[path.suffix].write(path, mesh)


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".glb"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-5, 0), (1e4, 0), (2, (412345.678, 5412345.678, 321))])
def test_another_reader_finds_the_same_triangles(tmp_path, suffix, scale, shift):
    mesh = Mesh(BALL.vertices * scale + shift, BALL.faces, COLORS)
    write_mesh(tmp_path / f"a{suffix}", mesh)
    read = trimesh.load_mesh(tmp_path / f"a{suffix}", process=False)
    np.testing.assert_allclose(read.triangles, mesh.vertices[mesh.faces], rtol=0, atol=1e-5 * scale)
    if suffix != ".glb":
        np.testing.assert_array_equal(read.visual.vertex_colors[read.faces, :3], COLORS[mesh.faces])


def test_gltf_colors_are_linear_under_a_plain_white_material(tmp_path):
    write_mesh(tmp_path / "a.glb", Mesh(BALL.vertices, BALL.faces, np.full_like(COLORS, (255, 128, 10))))
    (read,) = trimesh.load_scene(tmp_path / "a.glb", process=False).geometry.values()
    np.testing.assert_allclose(read.visual.vertex_attributes["color"][0], (1, 0.21586, 0.003035), rtol=1e-3)
    assert (read.visual.material.baseColorFactor == 255).all() and read.visual.material.metallicFactor == 0
    np.testing.assert_allclose(read.vertex_normals, BALL.vertices, atol=0.02)


@pytest.mark.parametrize("name", ["a.glb", "a.obj", "-my scan #2 ü.obj"])
def test_another_reader_finds_each_corner_its_color_in_the_texture(tmp_path, name):
    picture = np.kron([[[255, 0, 0], [0, 255, 0]], [[0, 0, 255], [90, 90, 90]]], np.ones((16, 16, 1))).astype(np.uint8)
    quarters = np.random.default_rng(0).integers(0, 2, (BALL.faces.size, 2))  # column, row
    texture = Texture(picture, 0.25 + quarters / 2, np.arange(BALL.faces.size).reshape(-1, 3))
    write_mesh(tmp_path / name, Mesh(BALL.vertices, BALL.faces, texture))
    read = trimesh.load_mesh(tmp_path / name, process=False)
    np.testing.assert_allclose(read.triangles, BALL.triangles, atol=1e-5)
    colors = read.visual.to_color().vertex_colors[read.faces.ravel(), :3]
    np.testing.assert_allclose(colors, picture[16 * quarters[:, 1], 16 * quarters[:, 0]], atol=3)


@pytest.mark.parametrize("mirrored", [False, True])
def test_a_normal_maps_red_runs_to_the_images_right_and_its_green_to_the_top(tmp_path, mirrored):
    """So says the glTF specification, whose UVs start at the image's top left."""
    uvs, faces, flat = np.array([(0.0, 1), (1, 1), (0, 0)]), np.array([(0, 1, 2)]), np.full((8, 8, 3), 128, np.uint8)
    right, top = np.array([(0, 0.6, 0.8), (1.0, 0, 0)])
    faces = faces[:, ::-1] if mirrored else faces
    mesh = Mesh(np.array([0 * top, 2 * right, 3 * top]), faces, Texture(flat, uvs, faces, flat))
    write_mesh(tmp_path / "a.glb", mesh)
    document, attribute = parts((tmp_path / "a.glb").read_bytes())
    tangents = attribute("TANGENT")
    np.testing.assert_allclose(tangents[:, :3], [right] * 3, atol=1e-5)
    np.testing.assert_allclose(np.cross(attribute("NORMAL"), tangents[:, :3]) * tangents[:, 3:], [top] * 3, atol=1e-5)
    assert document["samplers"][0]["minFilter"] == 9987  # LINEAR_MIPMAP_LINEAR
    assert ["extensions" in material for material in document["materials"]] == [True, False]

    write_mesh(tmp_path / "a.obj", mesh)
    read = trimesh.load_mesh(tmp_path / "a.obj", process=False)
    assert (tmp_path / read.visual.material.kwargs["norm"][0]).is_file()
    np.testing.assert_allclose(read.vertex_normals, attribute("NORMAL"), atol=1e-4)
