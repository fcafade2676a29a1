"""This is volume rendering on the GPU. A program is one warp with one ray, which it scans a chunk at a time."""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.field_layout import MIN_RAY_TRANSMITTANCE
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, kernel

_CHUNK = 32  # samples
_WARPS = 1


def program_ray(starts: Pointer) -> Lanes:
    """Return the number of this program's ray, its first sample and its number of samples."""
    ray = tl.program_id(0).to(tl.int64)
    first = tl.load(starts + ray)
    return ray, first.to(tl.int64), tl.load(starts + ray + 1) - first


def _chunk(done: Lanes) -> Lanes:
    return done + tl.arange(0, _CHUNK)


def _last(values: Lanes) -> Lanes:
    return tl.sum(tl.where(_chunk(0) == _CHUNK - 1, values, 0.0))


@kernel(warps=_WARPS)
def _weights(alphas: Unaligned, starts: Unaligned, weights: Unaligned, transmittances: Unaligned) -> None:
    _ray, first, length = program_ray(starts)
    done, carried = 0, 1.0
    while done < length:
        sample, valid = first + _chunk(done), _chunk(done) < length
        transmittance = carried * tl.cumprod(1.0 - tl.load(alphas + sample - 1, valid & (_chunk(done) > 0), 0.0))
        transmittance = tl.where(transmittance < MIN_RAY_TRANSMITTANCE, 0.0, transmittance)
        tl.store(transmittances + sample, transmittance, valid)
        tl.store(weights + sample, transmittance * tl.load(alphas + sample, valid, 0.0), valid)
        done, carried = done + _CHUNK, _last(transmittance)


def _in_front(far_passed: Lanes, far_gained: Lanes, near_passed: Lanes, near_gained: Lanes) -> Lanes:
    """Combine two layers into their joint transmittance, and the gradient that their own weights collect."""
    return far_passed * near_passed, far_gained * near_passed + near_gained


@kernel(warps=_WARPS)
def _weights_backward(
    alphas: Unaligned, transmittances: Unaligned, starts: Unaligned, d_weights: Unaligned, d_alphas: Unaligned
) -> None:
    """This scans from the far end of each ray, which needs no division by 1 - alpha."""
    _ray, first, length = program_ray(starts)
    done, carried = 0, 0.0
    while done < length:
        sample, valid = first + length - 1 - _chunk(done), _chunk(done) < length
        followed = valid & (_chunk(done) > 0)
        next_alpha = tl.load(alphas + sample + 1, followed, 0.0)
        layers = 1.0 - next_alpha, next_alpha * tl.load(d_weights + sample + 1, followed, 0.0)
        passed, gained = tl.associative_scan(layers, 0, _in_front)
        behind = carried * passed + gained
        grad = tl.load(transmittances + sample, valid, 0.0) * (tl.load(d_weights + sample, valid, 0.0) - behind)
        tl.store(d_alphas + sample, grad, valid)
        done, carried = done + _CHUNK, _last(behind)


@kernel(warps=_WARPS)
def _sums(weights: Unaligned, values: Unaligned, starts: Unaligned, sums: Unaligned, channels: int) -> None:
    ray, first, length = program_ray(starts)
    channel = 0
    while channel <= channels:
        done, total = 0, 0.0
        while done < length:
            sample, valid = first + _chunk(done), _chunk(done) < length
            value = tl.load(values + sample * channels + channel, valid & (channel < channels), 1.0)
            total += tl.sum(tl.load(weights + sample, valid, 0.0) * value)
            done += _CHUNK
        tl.store(sums + ray * (channels + 1) + channel, total)
        channel += 1


@kernel(warps=_WARPS)
def _sums_backward(
    weights: Unaligned,
    values: Unaligned,
    starts: Unaligned,
    d_sums: Unaligned,
    d_weights: Unaligned,
    d_values: Unaligned,
    channels: int,
) -> None:
    ray, first, length = program_ray(starts)
    ray_grads = d_sums + ray * (channels + 1)
    done, of_weights = 0, tl.load(ray_grads + channels)
    while done < length:
        sample, valid = first + _chunk(done), _chunk(done) < length
        weight = tl.load(weights + sample, valid, 0.0)
        channel, d_weight = 0, tl.zeros_like(weight) + of_weights
        while channel < channels:
            d_sum, at = tl.load(ray_grads + channel), sample * channels + channel
            d_weight += d_sum * tl.load(values + at, valid, 0.0)
            tl.store(d_values + at, d_sum * weight, valid)
            channel += 1
        tl.store(d_weights + sample, d_weight, valid)
        done += _CHUNK


@kernel(warps=_WARPS)
def _distortion(weights: Unaligned, middles: Unaligned, widths: Unaligned, starts: Unaligned, grads: Unaligned) -> None:
    """`mass` and `moment` are those of the samples so far, less those of the rest."""
    _ray, first, length = program_ray(starts)
    origin = tl.load(middles + first, length > 0, 0.0)  # measuring from here loses less to rounding
    done, mass, moment = 0, 0.0, 0.0
    while done < length:
        sample, valid = first + _chunk(done), _chunk(done) < length
        weight, middle = tl.load(weights + sample, valid, 0.0), tl.load(middles + sample, valid, 0.0) - origin
        done, mass, moment = done + _CHUNK, mass - tl.sum(weight), moment - tl.sum(weight * middle)
    done = 0
    while done < length:
        sample, valid = first + _chunk(done), _chunk(done) < length
        weight, middle = tl.load(weights + sample, valid, 0.0), tl.load(middles + sample, valid, 0.0) - origin
        masses, moments = mass + 2.0 * tl.cumsum(weight), moment + 2.0 * tl.cumsum(weight * middle)
        within = weight * tl.load(widths + sample, valid, 0.0) * (2 / 3)
        tl.store(grads + sample, 2.0 * (middle * masses - moments) + within, valid)
        done, mass, moment = done + _CHUNK, _last(masses), _last(moments)


def ray_weights(alphas: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(alphas), torch.empty_like(alphas)
    _weights(alphas, starts, *results, programs=len(starts) - 1)
    return results


def ray_weights_backward(alphas: Tensor, transmittances: Tensor, starts: Tensor, d_weights: Tensor) -> Tensor:
    d_alphas = torch.empty_like(alphas)
    _weights_backward(alphas, transmittances, starts, d_weights, d_alphas, programs=len(starts) - 1)
    return d_alphas


def ray_sums(weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    rays, channels = len(starts) - 1, values.shape[1]
    results = weights.new_empty(rays, channels + 1)
    _sums(weights, values, starts, results, channels, programs=rays)
    return results


def ray_sums_backward(weights: Tensor, values: Tensor, starts: Tensor, d_sums: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(weights), torch.empty_like(values)
    _sums_backward(weights, values, starts, d_sums, *results, values.shape[1], programs=len(starts) - 1)
    return results


def distortion_grads(weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor:
    grads = torch.empty_like(weights)
    _distortion(weights, middles, widths, starts, grads, programs=len(starts) - 1)
    return grads
