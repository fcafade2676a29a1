import numpy as np
import pytest
import torch

from nvs.rendering.channels import to_bytes


@pytest.mark.parametrize("shape", [(3, 9, 70), (1, 5, 3), (3, 4, 1), (3, 1, 1)])
def test_bytes_are_rounded_and_clipped_with_channels_last(shape):
    values = np.random.default_rng(0).uniform(-0.3, 1.3, (*shape[1:], shape[0])).astype(np.float32)
    expected = (values.clip(0, 1) * 255).round()
    values[0, 0, 0], expected[0, 0, 0] = np.nan, 0
    assert np.array_equal(to_bytes(torch.from_numpy(values).permute(2, 0, 1)).numpy(), expected)
