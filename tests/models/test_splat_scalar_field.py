import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from scipy.stats import multivariate_normal

from nvs.models.splats.model import SplatModel, pack


def model_of(positions, scales, rotations, opacities):
    parts = {
        "positions": positions,
        "log_scales": np.log(scales),
        "quaternions": 3 * rotations.as_quat(scalar_first=True),
        "opacity_logits": np.log(opacities / (1 - opacities)),
        "harmonics": np.zeros((len(positions), 16, 3)),
    }
    return SplatModel(pack({name: torch.tensor(part).float() for name, part in parts.items()}), 0.01, (1, 1, 1))


def values(model, points, spacing):
    return model.scalar_field().values(torch.tensor(points).float(), spacing).numpy()


@pytest.mark.parametrize("count", [1, 65, 9000])
def test_the_density_is_a_sum_of_flattened_blurred_gaussians(count, monkeypatch):
    monkeypatch.setattr("nvs.models.splats.scalar_field._PAIRS_AT_ONCE", {"cpu": 50})
    random, spacing = np.random.default_rng(0), 0.05
    scales = np.exp(random.uniform(np.log([1e-4, 0.02, 0.02]), np.log([0.1, 0.2, 1]), (70, 3)))
    splats = random.normal(5, 0.3, (70, 3)), random.permuted(scales, axis=1), Rotation.random(70, rng=random)
    opacities, points = random.uniform(0.1, 0.9, 70), random.normal(5, 0.3, (count, 3))
    expected = np.zeros(count)
    for centre, scale, rotation, opacity in zip(*splats, opacities, strict=True):
        matter = -np.log(1 - 0.999 * opacity) * 2 * np.pi * scale.prod() / scale.min()
        shape = rotation.as_matrix() * np.where(scale == scale.min(), np.minimum(scale, spacing / 2), scale)
        expected += matter * multivariate_normal(centre, shape @ shape.T + (spacing / 2) ** 2 * np.eye(3)).pdf(points)
    found = values(model_of(*splats, opacities), points, spacing)
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=0.02 / spacing)
    assert np.abs(found - expected).sum() < 0.02 * expected.sum() + 0.01 / spacing


@pytest.mark.parametrize("spacing", [0.003, 0.05])
@pytest.mark.parametrize("phase", [0, 0.25, 0.5])
def test_a_thin_splat_stops_the_same_light_wherever_it_lies_between_the_points(spacing, phase):
    disc = model_of(np.zeros((1, 3)), np.array([[1, 1, 1e-12]]), Rotation.identity(1), np.array([0.8]))
    line = np.outer(np.arange(-9, 9) + phase, (0, 0, spacing))
    assert 1 - np.exp(-values(disc, line, spacing).sum() * spacing) == pytest.approx(0.8, abs=0.01)


def test_broken_splats_count_for_nothing_and_no_points_give_no_values():
    def model(count):
        return model_of(np.zeros((count, 3)), np.full((count, 3), 0.1), Rotation.identity(count), np.full(count, 0.5))

    broken, points = model(5), np.random.default_rng(0).normal(0, 0.1, (99, 3))
    broken.table[0, 0, 1], broken.table[0, 3, 2], broken.table[0, 6:10, 3] = torch.nan, torch.inf, 0
    broken.table[0, 10, 4] = torch.nan
    np.testing.assert_array_equal(values(broken, points, 0.05), values(model(1), points, 0.05))
    assert values(broken, points + 9, 0.05).max() == 0
    assert values(broken, points[:0], 0.05).shape == (0,)
