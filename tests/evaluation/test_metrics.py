import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from nvs.evaluation.metrics import psnr, scores_on_device, ssim


def pair(seed, shape):
    rng = np.random.default_rng(seed)
    a = gaussian_filter(rng.random((*shape, 3)), 1)
    return a, (a + rng.normal(0.02, 0.05, a.shape)).clip(0, 1)


@pytest.mark.parametrize("shape", [(11, 11), (40, 57), (90, 13)])
def test_scores_agree_with_scikit_image(shape):
    (a, b), everywhere = pair(0, shape), np.ones(shape, bool)
    expected = structural_similarity(
        a, b, channel_axis=2, data_range=1, gaussian_weights=True, use_sample_covariance=False
    )
    assert ssim(a, b, everywhere) == pytest.approx(expected, abs=1e-9)
    assert psnr(a, b, everywhere) == pytest.approx(peak_signal_noise_ratio(a, b, data_range=1))


@pytest.mark.parametrize("score", [psnr, ssim])
def test_masked_pixels_count_neither_for_nor_against(score):
    a, b = pair(1, (80, 80))
    mask = np.indices((80, 80))[1] % 20 < 12
    spoiled = np.where(mask[..., None], b, 1.0)
    assert score(a, spoiled, mask) == pytest.approx(score(a, b, mask), abs=1e-12)
    assert score(a, spoiled, mask) == pytest.approx(score(a, b, np.ones_like(mask)), rel=0.05)


@pytest.mark.parametrize("shape", [(4, 3), (60, 57)])
def test_a_gpu_gets_the_same_scores(shape):
    (a, b), mask = pair(3, shape), np.indices(shape)[1] % 20 < 12
    found = scores_on_device(torch.from_numpy(a), torch.from_numpy(b), mask)
    assert found == pytest.approx((psnr(a, b, mask), ssim(a, b, mask)), abs=1e-9)


def test_equal_pictures_get_finite_top_scores_however_small():
    a, everywhere = pair(2, (4, 3))[0], np.ones((4, 3), bool)
    assert (psnr(a, a, everywhere), ssim(a, a, everywhere)) == pytest.approx((100, 1))
