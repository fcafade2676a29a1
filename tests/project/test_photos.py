from contextlib import suppress

import numpy as np
import torch
from PIL import Image

from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.project.photos import Photos
from nvs.project.views import View

CPU = torch.device("cpu")


def view_of(folder, name, pixels, mask=None):
    Image.fromarray(pixels).save(folder / f"{name}.png")
    if mask is not None:
        Image.fromarray(mask).save(folder / f"{name}-mask.png")
    camera = Camera(pixels.shape[1], pixels.shape[0], 10, 12, 3, 5, np.eye(4))
    return View(f"{name}.png", camera, folder / f"{name}.png", None if mask is None else folder / f"{name}-mask.png")


def cached(photos):
    """How many photos can be had once their files are gone."""
    count = 0
    for index in range(len(photos)):
        with suppress(NvsError):
            photos.get(index)
            count += 1
    return count


def test_a_smaller_photo_is_the_mean_of_what_the_full_one_shows(tmp_path):
    random = np.random.default_rng(0)
    pixels, mask = random.integers(256, size=(12, 16, 4), dtype=np.uint8), random.random((12, 16)) > 0.1
    small = Photos([view_of(tmp_path, "a", pixels, mask)], CPU).get(0, 0.5)
    shown = (pixels[..., :3] / 255 * pixels[..., 3:]).reshape(6, 2, 8, 2, 3).mean((1, 3))
    assert np.abs((small.pixels[:3] / 255 * small.pixels[3]).permute(1, 2, 0).numpy() - shown).max() < 1.5
    assert np.array_equal(small.mask, mask.reshape(6, 2, 8, 2).all((1, 3)))
    assert (small.camera.fx, small.camera.cy) == (5, 2.5)


def test_the_cache_keeps_to_its_limit_and_gives_the_same_photos(tmp_path):
    random = np.random.default_rng(0)
    views = [view_of(tmp_path, index, random.integers(256, size=(8, 8, 3), dtype=np.uint8)) for index in range(6)]
    bounded, roomy = Photos(views, CPU, limit=2 * 8 * 8 * 3), Photos(views, CPU)
    with bounded.reading_ahead():
        for scale in (0.25, 0.5, 1):
            for index in range(6):
                assert torch.equal(bounded.get(index, scale).pixels, roomy.get(index, scale).pixels)
    for view in views:
        view.picture_path.unlink()
    assert (cached(bounded), cached(roomy)) == (2, 6)
