"""This module compares and blends what the source views show at points, whatever their order and number.

The paper runs an MLP on every view of every sample, to weigh out the occluded ones. Here the variance is taken over
several fixed subsets of the views instead, as in Kang et al. 2001: what hides a point from the views on one side seldom
hides it from those on the other. That is one matrix product. V counts views, N points and C channels, which come first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nvs.geometry.camera import Camera

NUM_SUBSETS = 7  # all, the near, the nearest, and those to the right, left, top and bottom
NUM_BLEND_CONTROLS = 7

_NOISE_VARIANCE = 2e-5


@dataclass(frozen=True)
class ViewLayout:
    """This is where the sources stand around one target camera."""

    subsets: Tensor  # [NUM_SUBSETS, V], the weight of each view in each
    cues: Tensor  # [V, NUM_BLEND_CONTROLS - 2]; the first is the log of the baseline
    nearest: float  # a source's baseline times its focal length, which is its disparity at a depth of 1
    median: float

    @classmethod
    def of(cls, sources: Sequence[Camera], camera: Camera, device: torch.device) -> Self:
        offsets = np.array([each.position - camera.position for each in sources]) @ camera.pose[:3, :3]
        baselines = np.linalg.norm(offsets * (1, 1, 0.5), axis=1)  # A step forward moves most pixels less.
        baselines += 1e-3 * baselines.mean() + 1e-12
        x, y, z = offsets.T / np.linalg.norm(offsets, axis=1).clip(1e-12)
        second = np.sort(baselines)[:2][-1]
        near = second / (baselines + 0.3 * second)
        sides = [near * (0.2 + each.clip(0)) ** 3 for each in (x, -x, y, -y)]
        subsets = np.array([near**0.3, near**1.3, near**4, *sides])
        cues = np.column_stack([np.log(baselines / second), x, y, z, x * x - y * y])
        shifts = baselines * [each.fx for each in sources]
        subsets = subsets / subsets.max(1, keepdims=True) + 1e-3
        weights, known = (torch.tensor(each, dtype=torch.float32, device=device) for each in (subsets, cues))
        return cls(weights, known, float(shifts.min()), float(np.median(shifts)))

    def costs(self, groups: Sequence[Tensor], seen: Tensor) -> Tensor:
        """Return [(G + 1) NUM_SUBSETS, N]: each subset's log variance in G `groups` [C, V, N], and its support.

        `seen` [V, N] is 1 or 0. The support is 0 where a subset has one view or none, and nears 1 with many.
        """
        total = self.subsets @ seen + 1e-9
        support = (1 - (self.subsets.square() @ seen + 1e-18) / total.square()).clamp(min=0)
        scale, costs = 1 / (support + 0.005), []
        for values in groups:
            counted = values * seen
            means = self.subsets.expand(len(values), -1, -1).bmm(counted)
            variance = (self.subsets @ (counted * values).sum(0) - (means * means).sum(0) / total) / total
            costs.append(0.5 * (variance.clamp(min=0) * scale + _NOISE_VARIANCE).log() + 3)
        return torch.cat([*costs, 2 * support - 1])

    def blend(self, colors: Tensor, seen: Tensor, controls: Tensor) -> Tensor:
        """Blend `colors` [C, V, N] into [C, N], as the network's `controls` [NUM_BLEND_CONTROLS, N] say.

        Those choose among the views by where they stand, and then say how firmly to reject one that differs from that
        first blend, and from what difference on. Where no view sees a point, all count, with their edges' colours.
        """
        logits = self.cues @ controls[2:] + (30 * seen - 1.5 * self.cues[:, :1])
        errors = (colors - (colors * logits.softmax(0)).sum(1, keepdim=True)).square().sum(0)
        penalty = functional.softplus(controls[0]) * (errors + (controls[1].clamp(-8, 8) - 4).exp()).log()
        return (colors * (logits - penalty).softmax(0)).sum(1)
