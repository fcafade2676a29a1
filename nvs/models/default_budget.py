"""This is the budget that a run gets when the user gives none."""

import math

import torch

from nvs.models.method import TrainingSet


def default_budget_seconds(data: TrainingSet, factor: float) -> float:
    """Two cores get `factor` x the root of the capture's pixels, within 1 to 10 minutes; faster devices get less."""
    on_two_cores = min(max(factor * math.sqrt(data.useful_pixels()), 60), 600)
    share = 0.25 if data.device.type == "cuda" else min(max(math.sqrt(2 / torch.get_num_threads()), 0.5), 1)
    return round(on_two_cores * share, -1)
