"""Choosing the device to compute on."""

import torch


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N."""
    return torch.device("cpu")
