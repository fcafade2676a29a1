"""This is ResNet's first three stages (He et al. 2016) as an image encoder, which may start from ImageNet's weights.

It has no batch normalization, whose statistics would depend on a step's other examples. A backbone's is folded into the
convolutions. From scratch, each block starts as the identity, as in Fixup (Zhang et al. 2019), and may use group
normalization: without that, Muon's large steps grow the activations until a whole stage's ReLUs are dead.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from nvs.errors import NvsError

_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's
_NORM_EPS = 1e-5
_NORM_OF = {"conv1": "bn1", "conv2": "bn2", "0": "1"}  # by the last part of their names, in timm and torchvision


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, normalize: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = (nn.GroupNorm(1, outputs) if normalize else nn.Identity() for _ in range(2))
        self.conv1 = nn.Conv2d(inputs, outputs, 3, outputs // inputs, 1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1)
        self.downsample = nn.Sequential(*([nn.Conv2d(inputs, outputs, 1)] if outputs > inputs else []))
        nn.init.zeros_((self.norm2 if isinstance(self.norm2, nn.GroupNorm) else self.conv2).weight)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.norm2(self.conv2(self.norm1(self.conv1(maps)).relu_()))
        # A slice takes the place of the shortcut's stride. With AVX2 and few channels, oneDNN's gradient of a strided
        # 1x1 convolution writes past its buffer.
        shortcut = self.downsample(maps[..., ::2, ::2]) if self.downsample else maps
        return branch.add_(shortcut).relu_()


class ResNet(nn.Module):
    def __init__(self, width: int, blocks: Sequence[int], normalize: bool) -> None:
        """Each stage has so many `blocks`. The first is `width` channels wide, and each later one twice its last."""
        super().__init__()
        self.widths = [width, *(width << stage for stage in range(len(blocks)))]  # of the results
        self.conv1 = nn.Conv2d(3, width, 7, 2, 3)
        self.layers = nn.ModuleList(
            nn.Sequential(*(_BasicBlock(after if index else before, after, normalize) for index in range(count)))
            for before, after, count in zip(self.widths, self.widths[1:], blocks, strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map sRGB `images` [N, 3, H, W] to the features of the stem and of each stage, at 1/2, 1/4... of that size."""
        mean, std = images.new_tensor([_MEAN, _STD])[..., None, None]
        levels = [self.conv1(((images - mean) / std).contiguous(memory_format=torch.channels_last)).relu_()]
        for index, layer in enumerate(self.layers):
            levels.append(layer(levels[-1] if index else functional.max_pool2d(levels[-1], 3, 2, 1)))
        return levels

    def load_backbone(self, file: Path) -> None:
        """Take the weights of a ResNet-18 or ResNet-34 with timm's names, which must have this one's shape."""
        try:
            weights = _folded(load_file(file), len(self.layers))
            width = len(weights["conv1.weight"])
        except (OSError, SafetensorError, KeyError) as error:
            raise NvsError(f"{file} is missing, or is not a ResNet. Take that of timm/resnet34.a1_in1k.") from error
        try:
            self.load_state_dict(weights)
        except RuntimeError as error:
            if any(name.endswith("conv3.weight") for name in weights):
                raise NvsError(f"{file} has bottleneck blocks. Take a ResNet-18 or a ResNet-34.") from error
            stages = [name.split(".")[1] for name in weights if name.endswith("conv2.weight")]
            blocks = ",".join(str(stages.count(stage)) for stage in sorted(set(stages)))
            raise NvsError(
                f"The backbone has another shape than the encoder. Add --set encoder_width={width} "
                f"--set encoder_blocks={blocks}."
            ) from error


def _folded(stored: dict[str, Tensor], stages: int) -> dict[str, Tensor]:
    """Return the convolutions of the stem and so many `stages`, each with its batch normalization folded in."""
    weights, new_names = {}, {"conv1": "conv1"} | {f"layer{stage + 1}": f"layers.{stage}" for stage in range(stages)}
    for name, kernels in stored.items():
        *path, last = name.removesuffix(".weight").split(".")
        first, *rest = *path, last
        if kernels.dim() == 4 and first in new_names:
            norm = ".".join([*path, _NORM_OF.get(last, "bn3")])
            gain, bias, mean, variance = (
                stored[f"{norm}.{part}"].float() for part in ("weight", "bias", "running_mean", "running_var")
            )
            scale, conv = gain / (variance + _NORM_EPS).sqrt(), ".".join([new_names[first], *rest])
            weights[f"{conv}.weight"], weights[f"{conv}.bias"] = kernels * scale.view(-1, 1, 1, 1), bias - mean * scale
    return weights
