"""The budget of a run when the user gives none."""

import math

import torch

from nvs.models.method import TrainingSet


def default_budget_seconds(data: TrainingSet, pace: float) -> float:
    """On two cores, `pace` x the root of the capture's pixels, from one to ten minutes. Faster devices get less."""
    on_two_cores = min(max(pace * math.sqrt(data.useful_pixels()), 60), 600)
    share = 0.25 if data.device.type == "cuda" else min(max(math.sqrt(2 / torch.get_num_threads()), 0.5), 1)
    return round(on_two_cores * share, -1)
