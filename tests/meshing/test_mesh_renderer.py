"""Multisampling and mipmaps are checked on a textured square, whose image is known."""

import cv2
import numpy as np
import pytest

from nvs.formats.meshes.mesh import Mesh, Texture
from nvs.geometry.camera import Camera
from nvs.meshing.texturing.mesh_renderer import MeshRenderer

UVS, FACES = np.array([(0.0, 1), (1, 1), (1, 0), (0, 0)]), np.array([(0, 1, 2), (0, 2, 3)], np.int32)
SQUARE = np.array([(-0.5, -0.5, -1), (0.5, -0.5, -1), (0.5, 0.5, -1), (-0.5, 0.5, -1)])


def draw(image, side, vertices=SQUARE):
    camera = Camera(side, side, side, side, side / 2, side / 2, np.eye(4))
    return MeshRenderer(Mesh(vertices, FACES, Texture(image, UVS, FACES))).render(camera)


def test_a_texel_for_each_pixel_gives_the_texture_itself():
    image = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    color, coverage = draw(image, 32)
    np.testing.assert_allclose(255 * color, image, atol=0.1)
    assert (coverage == 1).all()


@pytest.mark.parametrize("side", [32, 23, 7])
def test_a_minified_checkerboard_is_half_of_the_light_all_over(side):
    board = np.repeat(255 * (np.indices((64, 64)).sum(0) % 2)[..., None], 3, -1).astype(np.uint8)
    np.testing.assert_allclose(draw(board, side)[0], 1.055 * 0.5 ** (1 / 2.4) - 0.055, atol=0.003)


def test_between_two_mipmaps_the_finer_fades_with_the_level_of_detail():
    stripes = np.zeros((64, 64, 3), np.uint8)
    stripes[:, ::2] = 255  # The next mipmap is plain.
    color, level = draw(stripes, 48)[0], np.log2(64 / 48)
    finest = cv2.resize(stripes / 255, (48, 48), interpolation=cv2.INTER_LINEAR)
    np.testing.assert_allclose(((color + 0.055) / 1.055) ** 2.4, (1 - level) * finest + level * 0.5, atol=0.005)


@pytest.mark.parametrize("textured", [False, True])
def test_an_edge_covers_its_share_of_each_pixel(textured):
    vertices, white = SQUARE * (10.5 / 16, 1, 1), np.full((4, 4, 3), 255, np.uint8)
    mesh = Mesh(vertices, FACES, Texture(white, UVS, FACES) if textured else white[0])
    color, coverage = MeshRenderer(mesh).render(Camera(16, 16, 16, 16, 8, 8, np.eye(4)))
    np.testing.assert_array_equal(coverage, np.tile([0, 0, 0.25, *[1] * 10, 0.25, 0, 0], (16, 1)))
    np.testing.assert_allclose(color[coverage > 0], 1, atol=1e-4)
