"""The generated objects that few-shot methods learn from."""

import numpy as np
import pytest
import torch
from scipy.ndimage import label

from nvs.synthetic.procedural.objects import generated_objects, unseen_object


@pytest.mark.parametrize("number", range(8))
def test_an_object_is_one_piece_that_just_fits_the_unit_ball(number):
    photographed, radii, fills = generated_objects(5)(number), [], []
    for camera in photographed.cameras:
        rgba, depth = photographed.scene.render(camera)
        points = camera.position + depth[..., None] * camera.directions(camera.pixel_centres())
        radii.append(np.linalg.norm(points[depth > 0], axis=1).max())
        fills.append(rgba[..., 3].mean())
        assert label(rgba[..., 3], np.ones((3, 3)))[1] == 1
    assert 0.93 < max(radii) <= 1 and 0.12 < np.mean(fills) < 0.6


def test_an_object_follows_from_the_seed_and_the_number_and_is_never_a_scored_one():
    def picture(photographed):
        return photographed.image(0).rgba

    supply = generated_objects(1)
    others = supply(1), supply(10**6), generated_objects(0)(0), unseen_object(0), unseen_object(1)
    assert torch.equal(picture(supply(0)), picture(generated_objects(1)(0)))
    assert len({picture(each).numpy().tobytes() for each in (supply(0), *others)}) == 6
