import cv2
import numpy as np
import pytest
import torch

from nvs.project.area_resize import shrink_mask, shrink_pixels


@pytest.mark.parametrize("size", [(37, 22), (19, 11), (9, 6), (1, 1)])
@pytest.mark.parametrize("channels", [3, 4])
def test_it_agrees_with_opencv(size, channels):
    def mean(values):
        return cv2.resize(values.astype(float), size, interpolation=cv2.INTER_AREA)

    rng = np.random.default_rng(0)
    pixels, mask = rng.integers(1, 256, (channels, 22, 37), np.uint8), rng.random((22, 37)) > 0.05
    alpha = pixels[3].astype(float) if channels == 4 else np.ones((22, 37))
    expected = [*(mean(each * alpha) / mean(alpha) for each in pixels[:3]), mean(alpha)][:channels]
    np.testing.assert_allclose(shrink_pixels(torch.from_numpy(pixels), *size), expected, atol=0.501)
    assert np.array_equal(shrink_mask(torch.from_numpy(mask), *size), mean(~mask) < 1e-4)
