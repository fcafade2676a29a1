"""The sRGB curve."""

import numpy as np


def to_linear(levels: np.ndarray) -> np.ndarray:
    """Both run from 0 to 1."""
    return np.where(levels > 0.04045, ((levels + 0.055) / 1.055) ** 2.4, levels / 12.92)
