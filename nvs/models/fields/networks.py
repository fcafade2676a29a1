"""Heads: the networks that turn encodings into density and colour. All have ReLU between their layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from nvs.kernels.field_layout import MAX_LAYERS, MAX_WIDTH, WIDTH_UNIT, weight_count, weight_matrices
from nvs.kernels.ops.mlp import mlp


class FusedMlp(nn.Module):
    """Small, without biases, and fused into one kernel."""

    def __init__(self, widths: tuple[int, ...], outputs: int, generator: torch.Generator, exact: bool = False) -> None:
        """An `exact` one never rounds to bfloat16, whose steps would show in a distance."""
        super().__init__()
        self.widths, self.outputs, self.exact = widths, outputs, exact
        weights = torch.empty(weight_count(widths), device="cpu")
        for matrix in weight_matrices(weights, widths):
            nn.init.xavier_uniform_(matrix, generator=generator)
        self.weights = nn.Parameter(weights)

    def forward(self, inputs: Tensor) -> Tensor:
        return mlp(inputs, self.weights, self.widths, self.outputs, mixed=not self.exact)

    def warm_up(self) -> None:
        """A GPU compiles both passes for each shape of network. This has it do so now."""
        inputs, weights = self.weights.new_zeros(1, self.widths[0]), self.weights.detach().requires_grad_()
        mlp(inputs, weights, self.widths, self.outputs, mixed=not self.exact).sum().backward()

    @torch.no_grad()
    def silence(self, outputs: int) -> None:
        """Make that many of the first outputs start at about zero."""
        weight_matrices(self.weights, self.widths)[-1][:, :outputs] *= 1e-3


class Mlp(nn.Module):
    """Of any size, with biases. The layer numbered `skip` gets the inputs again."""

    def __init__(
        self, inputs: int, hidden: Sequence[int], outputs: int, generator: torch.Generator, skip: int | None = None
    ) -> None:
        super().__init__()
        self.skip, self.matrices, self.biases = skip, nn.ParameterList(), nn.ParameterList()
        for layer, (before, after) in enumerate(zip((inputs, *hidden), (*hidden, outputs), strict=True)):
            matrix = torch.empty(before + inputs * (layer == skip), after, device="cpu")
            self.matrices.append(nn.init.xavier_uniform_(matrix, generator=generator))
            self.biases.append(matrix.new_zeros(after))

    def forward(self, inputs: Tensor) -> Tensor:
        values = inputs
        for layer, (matrix, bias) in enumerate(zip(self.matrices, self.biases, strict=True)):
            values = values.relu_() if layer else values
            values = torch.addmm(bias, torch.cat([values, inputs], 1) if layer == self.skip else values, matrix)
        return values


class Total(nn.Module):
    """In place of a network: the sum of the encoding's columns."""

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.sum(1, keepdim=True)


def small_head(inputs: int, hidden: Sequence[int], outputs: int, generator: torch.Generator) -> nn.Module:
    """Fused, if the kernel takes these sizes."""
    widths = inputs, *hidden, outputs + -outputs % WIDTH_UNIT
    if len(hidden) < MAX_LAYERS and all(width <= MAX_WIDTH and width % WIDTH_UNIT == 0 for width in widths):
        return FusedMlp(widths, outputs, generator)
    return Mlp(inputs, hidden, outputs, generator)
