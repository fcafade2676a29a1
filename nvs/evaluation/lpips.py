"""This module computes LPIPS (Zhang et al. 2018), version 0.1 on VGG16. Lower means more alike."""

from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, conv2d, max_pool2d

from nvs.errors import NvsError
from nvs.formats.hub import WEIGHTS_FILE, locate_weights, missing_extra

DEFAULT_WEIGHTS = "timm/vgg16.tv_in1k"

_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # the convolutions' indices in VGG16's features
_WIDTHS = (64, 128, 256, 512, 512)
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_MIN_SIDE = 2 ** (len(_STAGES) - 1)


class Lpips:
    def __init__(self, weights: str | Path, device: torch.device) -> None:
        """`weights` names VGG16 on the model hub, or is a folder that holds its model.safetensors."""
        self._device = device
        self._channel_weights = _read_channel_weights(device)
        self._stages = _read_vgg(locate_weights(weights, "lpips", "VGG16"), device)

    @torch.no_grad()
    def __call__(self, a: np.ndarray, b: np.ndarray, mask: np.ndarray) -> float:
        """Compare two images [H, W, 3] in [0, 1], over the pixels where `mask` [H, W] is true."""
        if min(mask.shape) < _MIN_SIDE:
            raise NvsError(f"LPIPS needs pictures of at least {_MIN_SIDE} pixels a side. Leave out --lpips.")
        # The network sees far across a mask's edge, so what lies behind it is made the same in both.
        features = [self._to_tensor((each - _MEAN) / _STD) for each in (np.where(mask[..., None], a, b), b)]
        counted, total = self._to_tensor(mask[..., None]), 0.0
        for stage, channel_weights in zip(self._stages, self._channel_weights, strict=True):
            for index in range(2):  # one image at a time: the first stage takes 256 bytes a pixel
                for kernels, biases in stage:
                    features[index] = conv2d(features[index], kernels, biases, padding=1).relu_()
            pooled = [max_pool2d(each, 2, ceil_mode=stage is self._stages[-1]) for each in features]
            first, second = (
                each.div_(torch.linalg.vector_norm(each, dim=1, keepdim=True) + 1e-10) for each in features
            )
            distances = conv2d(first.sub_(second).square_(), channel_weights)  # [1, 1, h, w]
            shares = adaptive_avg_pool2d(counted, (distances.shape[2], distances.shape[3]))
            total, features = total + ((distances * shares).sum() / shares.sum()).item(), pooled
        return total

    def _to_tensor(self, image: np.ndarray) -> Tensor:
        return torch.from_numpy(image.astype(np.float32)).permute(2, 0, 1)[None].to(self._device)


def _read_channel_weights(device: torch.device) -> list[Tensor]:
    """Return each stage's linear weights [1, C, 1, 1] from torchmetrics, whose own LPIPS would need torchvision."""
    try:
        file = distribution("torchmetrics").locate_file("torchmetrics/functional/image/lpips_models/vgg.pth")
    except PackageNotFoundError as error:
        raise missing_extra("lpips") from error
    # The file is in torch's legacy format, which newer versions read only in this way. It is part of an installed
    # package, and so as trusted as that package's code.
    stored = torch.load(str(file), map_location=device, weights_only=False)
    return [stored[f"lin{index}.model.1.weight"] for index in range(len(_STAGES))]


def _read_vgg(file: Path, device: torch.device) -> list[list[tuple[Tensor, Tensor]]]:
    """Return, for each stage, each convolution's kernels [out, in, 3, 3] and biases [out]."""
    stages: list[list[tuple[Tensor, Tensor]]] = []
    inputs = 3
    try:
        with safe_open(file, "pt") as stored:
            for indices, width in zip(_STAGES, _WIDTHS, strict=True):
                stages.append([])
                for index in indices:
                    kernels, biases = (stored.get_tensor(f"features.{index}.{part}") for part in ("weight", "bias"))
                    if kernels.shape != (width, inputs, 3, 3) or biases.shape != (width,):
                        raise ValueError("another network")
                    stages[-1].append((kernels.float().to(device), biases.float().to(device)))
                    inputs = width
    except (OSError, SafetensorError, ValueError) as error:
        raise NvsError(f"{file} is missing, or is not VGG16. Take the {WEIGHTS_FILE} of {DEFAULT_WEIGHTS}.") from error
    return stages
