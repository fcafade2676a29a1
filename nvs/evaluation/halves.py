"""This name has moved."""

from nvs.evaluation.protocol import counted_pixels as counted_pixels
