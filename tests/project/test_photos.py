import threading
from contextlib import suppress

import numpy as np
import pytest
import torch
from PIL import Image

from nvs.errors import NvsError
from nvs.geometry.camera import Camera
from nvs.project import photos as photos_module
from nvs.project.photos import PhotoCache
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
    small = PhotoCache([view_of(tmp_path, "a", pixels, mask)], CPU).get(0, 0.5)
    shown = (pixels[..., :3] / 255 * pixels[..., 3:]).reshape(6, 2, 8, 2, 3).mean((1, 3))
    assert np.abs((small.pixels[:3] / 255 * small.pixels[3]).permute(1, 2, 0).numpy() - shown).max() < 1.5
    assert np.array_equal(small.mask, mask.reshape(6, 2, 8, 2).all((1, 3)))
    assert (small.camera.fx, small.camera.cy) == (5, 2.5)


def test_what_alpha_hides_is_read_only_on_request(tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, size=(12, 16, 4), dtype=np.uint8)
    pixels[:4, :, 3], pixels[4, :, 3] = 0, 1
    view = view_of(tmp_path, "a", pixels)
    shown = PhotoCache([view], CPU).get(0).pixels.permute(1, 2, 0).numpy()
    assert not shown[:4].any() and np.array_equal(shown[4:], pixels[4:])
    assert np.array_equal(view.read_unmasked(), pixels[..., :3])


def test_the_cache_keeps_to_its_limit_and_gives_the_same_photos(tmp_path):
    random = np.random.default_rng(0)
    views = [view_of(tmp_path, index, random.integers(256, size=(8, 8, 3), dtype=np.uint8)) for index in range(6)]
    bounded, roomy = PhotoCache(views, CPU, limit=4 * 8 * 8 * 3), PhotoCache(views, CPU)
    with bounded.prefetching():
        for scale in (0.25, 0.5, 1):
            for index, photo in enumerate(bounded.iterate(range(6), scale)):
                assert torch.equal(photo.pixels, roomy.get(index, scale).pixels)
    for view in views:
        view.picture_path.unlink()
    assert (cached(bounded), cached(roomy)) == (4, 6)


@pytest.mark.parametrize("size", [(160, 120), (163, 109)])
@pytest.mark.parametrize("scale", [0.5, 0.25, 0.1])
def test_a_large_captures_jpegs_are_decoded_small_and_stay_in_place(tmp_path, monkeypatch, size, scale):
    def waves(camera):
        x, y = np.moveaxis(camera.pixel_centres() / (camera.width, camera.height), -1, 0)
        return 128 + 50 * np.sin(7 * x) + 50 * np.sin(6 * y)

    view = View("a.jpg", Camera(*size, 10, 12, 3, 5, np.eye(4)), tmp_path / "a.jpg")
    Image.fromarray(np.uint8(waves(view.camera).round())).save(view.picture_path, quality=98)
    monkeypatch.setattr(photos_module, "_LARGE", 0)
    monkeypatch.delattr(View, "read_picture")
    photo = PhotoCache([view], CPU).get(0, scale)
    assert np.abs(photo.pixels.numpy() - waves(photo.camera))[:, 1:-1, 1:-1].mean() < 0.8


def test_what_is_expected_is_decoded_once_by_another_thread_and_its_faults_reach_the_reader(tmp_path, monkeypatch):
    views = [view_of(tmp_path, index, np.zeros((8, 8, 3), np.uint8)) for index in range(9)]
    photos, read, readers, begun = PhotoCache(views, CPU, limit=600), View.read_picture, [], threading.Semaphore(0)

    def noting(view):
        readers.append(threading.current_thread())
        begun.release()
        return read(view)

    monkeypatch.setattr(View, "read_picture", noting)
    views[1].picture_path.unlink()
    for index in (0, 1):
        photos.prefetch(index, 0.5)
        assert begun.acquire(timeout=60)
    assert photos.get(0, 0.5).pixels.shape == (3, 4, 4)
    with pytest.raises(NvsError, match="missing"):
        photos.get(1, 0.5)
    assert len(readers) == 2 and threading.current_thread() not in readers
