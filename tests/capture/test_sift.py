"""The SIFT detector is tested on blobs at known places."""

import numpy as np
import pytest

from nvs.capture.sift import detect_sift


@pytest.mark.parametrize("by_scale, masked, centre", [(False, False, 40), (True, False, 110), (True, True, 40)])
def test_the_strongest_or_the_largest_feature_outside_the_mask_is_kept(by_scale, masked, centre):
    y, x = np.mgrid[:96, :160] + 0.5
    small, large = (np.exp(-((x - at) ** 2 + (y - 48) ** 2) / (2 * sigma**2)) for at, sigma in ((40, 2.5), (110, 7)))
    gray = np.rint(30 + 200 * small + 80 * large).astype(np.uint8)
    pixels, _ = detect_sift(gray, (x < (70 if masked else 160)).astype(np.uint8), 1, by_scale=by_scale)
    np.testing.assert_allclose(pixels[0], (centre, 48), atol=0.15)
