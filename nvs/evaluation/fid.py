"""This module computes the Fréchet inception distance, or FID (Heusel et al. 2017). Lower means more alike.

It fits a Gaussian to the Inception-v3 features (Szegedy et al. 2016) of the renders, and another to those of the
photos. The network is written out here because the libraries that have it need torchvision.
"""

from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from nvs.errors import NvsError
from nvs.formats.hub import WEIGHTS_FILE, locate_weights

DEFAULT_INCEPTION = "timm/inception_v3.tv_in1k"
MIN_FID_VIEWS = 50  # With half as many, which views are taken moves the distance by about a tenth.

_SIDE = 299
# A block's branches are chains of convolutions, named as in torchvision without their prefix "branch".
_A = "1x1", "5x5_1 5x5_2", "3x3dbl_1 3x3dbl_2 3x3dbl_3"
_B = "3x3", "3x3dbl_1 3x3dbl_2 3x3dbl_3"
_C = "1x1", "7x7_1 7x7_2 7x7_3", "7x7dbl_1 7x7dbl_2 7x7dbl_3 7x7dbl_4 7x7dbl_5"
_D = "3x3_1 3x3_2", "7x7x3_1 7x7x3_2 7x7x3_3 7x7x3_4"
_E = "1x1", "3x3_1 3x3_2a", "3x3_1 3x3_2b", "3x3dbl_1 3x3dbl_2 3x3dbl_3a", "3x3dbl_1 3x3dbl_2 3x3dbl_3b"
BLOCKS = {"5b": _A, "5c": _A, "5d": _A, "6a": _B, "6b": _C, "6c": _C, "6d": _C, "6e": _C, "7a": _D, "7b": _E, "7c": _E}
REDUCTIONS = "6a", "7a"  # These halve the resolution.


class Fid:
    """Give `add` each view's render and photo, and then read `distance`."""

    def __init__(self, weights: str | Path, device: torch.device) -> None:
        """`weights` names Inception-v3 on the model hub, or is a folder that holds its model.safetensors."""
        file, self._device = locate_weights(weights, "fid", "Inception-v3"), device
        self._pairs: list[np.ndarray] = []
        try:
            stored = load_file(file)
            self._weights = {name: values.float() for name, values in stored.items()}
            self._network(torch.zeros(1, 3, 75, 75, device="cpu"))  # the smallest image that it takes
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise NvsError(
                f"{file} is missing, or is not Inception-v3. Take the {WEIGHTS_FILE} of {DEFAULT_INCEPTION}."
            ) from error
        self._weights = {name: values.to(device) for name, values in self._weights.items()}

    def add(self, render: np.ndarray, photo: np.ndarray, mask: np.ndarray) -> None:
        """Take two images [H, W, 3] in [0, 1]. Where `mask` [H, W] is false, both are made white."""
        self._pairs.append(self.features(np.where(mask[..., None], [render, photo], 1)))

    @property
    def distance(self) -> float:
        return frechet_distance(*np.stack(self._pairs, 1))

    def features(self, images: np.ndarray) -> np.ndarray:
        """Return [N, 2048] for `images` [N, H, W, 3] in [0, 1]. Resizing is antialiased (Parmar et al. 2022)."""
        planes = torch.from_numpy(images.astype(np.float32)).permute(0, 3, 1, 2).to(self._device)
        resized = functional.interpolate(planes, (_SIDE, _SIDE), mode="bicubic", antialias=True).clamp_(0, 1)
        return self._network(2 * resized - 1).cpu().numpy()

    def _network(self, values: Tensor) -> Tensor:
        values = self._conv(self._conv(values, "Conv2d_1a_3x3", stride=2), "Conv2d_2a_3x3", padded=False)
        values = functional.max_pool2d(self._conv(values, "Conv2d_2b_3x3"), 3, 2)
        values = self._conv(self._conv(values, "Conv2d_3b_1x1"), "Conv2d_4a_3x3", padded=False)
        values = functional.max_pool2d(values, 3, 2)
        for block, branches in BLOCKS.items():
            prefix, reduces, outputs = f"Mixed_{block}.branch", block in REDUCTIONS, []
            for *layers, last in map(str.split, branches):
                branch = values
                for layer in layers:
                    branch = self._conv(branch, prefix + layer)
                outputs.append(self._conv(branch, prefix + last, stride=1 + reduces))
            if reduces:
                outputs.append(functional.max_pool2d(values, 3, 2))
            else:
                outputs.append(
                    self._conv(functional.avg_pool2d(functional.pad(values, [1] * 4), 3, 1), prefix + "_pool")
                )
            values = torch.cat(outputs, 1)
        return values.mean((2, 3))

    def _conv(self, values: Tensor, name: str, stride: int = 1, padded: bool = True) -> Tensor:
        """Apply a convolution, batch normalization and a ReLU. One with a stride is never padded."""
        padding = "same" if padded and stride == 1 else "valid"
        values = functional.conv2d(values, self._weights[f"{name}.conv.weight"], None, stride, padding)
        mean, variance, gain, bias = (
            self._weights[f"{name}.bn.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(values, mean, variance, gain, bias, eps=1e-3).relu_()


def frechet_distance(a: np.ndarray, b: np.ndarray) -> float:
    """Return the squared 2-Wasserstein distance between the Gaussians fitted to the samples `a` [N, D] and `b` [M, D].

    With covariances R'R and S'S, the trace of their product's root is the sum of the singular values of RS'. That
    needs no matrix root, and is exact where few samples leave the covariances singular.
    """
    a, b = a.astype(np.float64), b.astype(np.float64)
    first, second = (np.linalg.qr(each - each.mean(0), mode="r") / np.sqrt(len(each) - 1) for each in (a, b))
    spread = np.sum(first**2) + np.sum(second**2) - 2 * np.linalg.norm(first @ second.T, "nuc")
    return max(0.0, float(np.sum((a.mean(0) - b.mean(0)) ** 2) + spread))
