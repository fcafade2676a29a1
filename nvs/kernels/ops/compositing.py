"""This is volume rendering over packed samples (see field_layout): transmittance, weighted sums and distortion loss."""

from typing import Any

import torch
from torch import Tensor

from nvs.kernels.backends import backend_for


def ray_weights(alphas: Tensor, starts: Tensor) -> Tensor:
    """Return each sample's alpha [N] times its transmittance. This is differentiable even where alpha is 1."""
    return _Weights.apply(alphas.float().contiguous(), starts)


def ray_sums(weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    """Return [rays, C + 1]: each ray's sum of `weights` [N] x `values` [N, C], and last that of the weights alone."""
    if values.dim() != 2 or weights.shape != values.shape[:1]:
        raise ValueError("the values must be [N, C] for N weights")
    return _Sums.apply(weights.float().contiguous(), values.float().contiguous(), starts)


def distortion_loss(weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor:
    """Return the distortion loss of Mip-NeRF 360 (Barron et al. 2022), summed over rays.

    It is the expected distance between two points drawn by `weights`, and is differentiable by them. Each sample is an
    interval, with `middles` [N] that rise along a ray, and `widths` [N].
    """
    if not weights.shape == middles.shape == widths.shape:
        raise ValueError("the weights, middles and widths must have one shape")
    plain, middles, widths = (values.detach().float().contiguous() for values in (weights, middles, widths))
    grads = backend_for(weights).distortion_grads(plain, middles, widths, starts)
    loss = (weights * grads).sum()
    return loss - 0.5 * loss.detach()  # a quadratic form is half of the weights times its gradient


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, alphas: Tensor, starts: Tensor) -> Tensor:
        weights, transmittance = backend_for(alphas).ray_weights(alphas, starts)
        ctx.save_for_backward(alphas, transmittance, starts)
        return weights

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor, None]:
        alphas, transmittance, starts = ctx.saved_tensors
        return backend_for(alphas).ray_weights_backward(alphas, transmittance, starts, d_weights.contiguous()), None


class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values, starts)
        return backend_for(weights).ray_sums(weights, values, starts)

    @staticmethod
    def backward(ctx: Any, d_sums: Tensor) -> tuple[Tensor | None, ...]:
        weights, values, starts = ctx.saved_tensors
        return *backend_for(d_sums).ray_sums_backward(weights, values, starts, d_sums.contiguous()), None
