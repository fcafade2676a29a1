"""Volume rendering over packed samples (see field_layout): weights, weighted sums, and the distortion loss."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import kernels_for


def ray_weights(alphas: Tensor, starts: Tensor) -> Tensor:
    """Each sample's alpha [N] times the light that reaches it. Differentiable, even where alpha is 1."""
    return _Weights.apply(alphas.float().contiguous(), starts)


def ray_sums(weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """[rays, C + 1]: along each ray, the sum of `weights` [N] x `values` [N, C], and last that of the weights alone."""
    if values.dim() != 2 or weights.shape != values.shape[:1]:
        raise ValueError("the values must be [N, C] for N weights")
    return _Sums.apply(weights.float().contiguous(), values.float().contiguous(), starts)


def distortion_loss(weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor:
    """The sum over rays of the expected distance between two points drawn by `weights`, which it is differentiable by.

    Each sample is an interval, with `middles` [N] that rise along a ray, and `widths` [N]. (Barron et al. 2022)
    """
    if not weights.shape == middles.shape == widths.shape:
        raise ValueError("the weights, middles and widths must have one shape")
    plain = (values.detach().float().contiguous() for values in (weights, middles, widths))
    slopes = kernels_for(weights, "compositing").distortion_slopes(*plain, starts)
    loss = (weights * slopes).sum()
    return loss - 0.5 * loss.detach()  # a quadratic form is half of the weights times its gradient


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, alphas: Tensor, starts: Tensor) -> Tensor:
        weights, light = kernels_for(alphas, "compositing").weights(alphas, starts)
        ctx.save_for_backward(alphas, light, starts)
        return weights

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor, None]:
        kernels = kernels_for(d_weights, "compositing")
        return kernels.weights_backward(*ctx.saved_tensors, d_weights.contiguous()), None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values, starts)
        return kernels_for(weights, "compositing").sums(weights, values, starts)

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        return *kernels_for(d_sums, "compositing").sums_backward(*ctx.saved_tensors, d_sums.contiguous()), None
