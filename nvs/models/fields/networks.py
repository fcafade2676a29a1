"""This module has the MLPs that turn encodings into density and colour. All have ReLU between their layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nvs.kernels.field_layout import MAX_LAYERS, MAX_WIDTH, WIDTH_UNIT, weight_count, weight_matrices
from nvs.kernels.ops.mlp import has_kernel, mlp


class FusedMlp(nn.Module):
    """A fully fused MLP is small, has no biases, and runs as one kernel (Müller et al. 2021)."""

    def __init__(self, widths: tuple[int, ...], outputs: int, generator: torch.Generator, mixed: bool = True) -> None:
        """With `mixed` precision, it multiplies in bfloat16 where the hardware does that quickly."""
        super().__init__()
        self.widths, self.outputs, self.mixed = widths, outputs, mixed
        weights = torch.empty(weight_count(widths), device="cpu")
        for matrix in weight_matrices(weights, widths):
            nn.init.xavier_uniform_(matrix, generator=generator)
        self.weights = nn.Parameter(weights)

    def forward(self, inputs: Tensor) -> Tensor:
        return mlp(inputs, self.weights, self.widths, self.outputs, mixed=self.mixed)

    @property
    def has_kernel(self) -> bool:
        return has_kernel(self.weights.device, self.widths, self.mixed)

    def warm_up(self) -> None:
        """Run both passes once, since a GPU compiles them anew for each shape of network."""
        inputs, weights = self.weights.new_zeros(1, self.widths[0]), self.weights.detach().requires_grad_()
        mlp(inputs, weights, self.widths, self.outputs, mixed=self.mixed).sum().backward()

    @torch.no_grad()
    def start_near_zero(self) -> None:
        weight_matrices(self.weights, self.widths)[-1][:, : self.outputs] *= 1e-3


class Mlp(nn.Module):
    """This MLP has any size, and biases. A skip connection gives the inputs again to the layer numbered `skip`.

    With `mixed` precision, a GPU that has bfloat16 multiplies in it and sums in float32. Only the network is affected:
    turning on TF32 for all of torch would also round the angles of positional encodings.
    """

    def __init__(
        self,
        inputs: int,
        hidden: Sequence[int],
        outputs: int,
        generator: torch.Generator,
        skip: int | None = None,
        mixed: bool = True,
    ) -> None:
        super().__init__()
        self.skip, self.mixed, self.matrices, self.biases = skip, mixed, nn.ParameterList(), nn.ParameterList()
        for layer, (before, after) in enumerate(zip((inputs, *hidden), (*hidden, outputs), strict=True)):
            matrix = torch.empty(before + inputs * (layer == skip), after, device="cpu")
            self.matrices.append(nn.init.xavier_uniform_(matrix, generator=generator))
            self.biases.append(matrix.new_zeros(after))

    def forward(self, inputs: Tensor) -> Tensor:
        given = inputs.dtype
        dtype = torch.bfloat16 if self.mixed and has_bfloat16(inputs.device) else given
        values = inputs = inputs.to(dtype)
        for layer, (matrix, bias) in enumerate(zip(self.matrices, self.biases, strict=True)):
            values = values.relu_() if layer else values
            values = torch.cat([values, inputs], 1) if layer == self.skip else values
            values = torch.addmm(bias.to(dtype), values, matrix.to(dtype))
        return values.to(given)


def has_bfloat16(device: torch.device) -> bool:
    """NVIDIA's cards have it from sm_80 on, and so do all of AMD's that ROCm supports, whose numbers are higher."""
    return device.type == "cuda" and torch.cuda.get_device_properties(device).major >= 8


class FeatureSum(nn.Module):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.sum(1, keepdim=True)


def make_mlp(
    inputs: int, hidden: Sequence[int], outputs: int, generator: torch.Generator, mixed: bool = True
) -> nn.Module:
    """Return a fused MLP if the kernel takes these sizes, and otherwise a plain one."""
    widths = inputs, *hidden, outputs + -outputs % WIDTH_UNIT
    if len(hidden) < MAX_LAYERS and all(width <= MAX_WIDTH and width % WIDTH_UNIT == 0 for width in widths):
        return FusedMlp(widths, outputs, generator, mixed)
    return Mlp(inputs, hidden, outputs, generator, mixed=mixed)
