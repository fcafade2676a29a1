"""Volume rendering on the GPU. A program is one warp with one ray, which it scans a stretch at a time."""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, kernel

_STRETCH = 32  # samples
_WARPS = 1
_DARK = 1e-12  # less light than this is none, as on the CPU, so that what is hidden gets no gradient


def _own_ray(starts: Pointer) -> Lanes:
    """Its number, its first sample and its number of samples."""
    ray = tl.program_id(0).to(tl.int64)
    first = tl.load(starts + ray)
    return ray, first.to(tl.int64), tl.load(starts + ray + 1) - first


def _stretch(done: Lanes) -> Lanes:
    return done + tl.arange(0, _STRETCH)


def _last(values: Lanes) -> Lanes:
    return tl.sum(tl.where(_stretch(0) == _STRETCH - 1, values, 0.0))


@kernel(warps=_WARPS)
def _weights(alphas: Unaligned, starts: Unaligned, weights: Unaligned, lights: Unaligned) -> None:
    _ray, first, length = _own_ray(starts)
    done, carried = 0, 1.0
    while done < length:
        sample, present = first + _stretch(done), _stretch(done) < length
        light = carried * tl.cumprod(1.0 - tl.load(alphas + sample - 1, present & (_stretch(done) > 0), 0.0))
        light = tl.where(light < _DARK, 0.0, light)
        tl.store(lights + sample, light, present)
        tl.store(weights + sample, light * tl.load(alphas + sample, present, 0.0), present)
        done, carried = done + _STRETCH, _last(light)


def _in_front(far_passed: Lanes, far_gained: Lanes, near_passed: Lanes, near_gained: Lanes) -> Lanes:
    """Two layers as one: the share of light that passes both, and what the loss gains from the rest."""
    return far_passed * near_passed, far_gained * near_passed + near_gained


@kernel(warps=_WARPS)
def _weights_backward(
    alphas: Unaligned, lights: Unaligned, starts: Unaligned, d_weights: Unaligned, d_alphas: Unaligned
) -> None:
    """From the far end of each ray, which needs no division by 1 - alpha."""
    _ray, first, length = _own_ray(starts)
    done, carried = 0, 0.0
    while done < length:
        sample, present = first + length - 1 - _stretch(done), _stretch(done) < length
        followed = present & (_stretch(done) > 0)
        next_alpha = tl.load(alphas + sample + 1, followed, 0.0)
        layers = 1.0 - next_alpha, next_alpha * tl.load(d_weights + sample + 1, followed, 0.0)
        passed, gained = tl.associative_scan(layers, 0, _in_front)
        behind = carried * passed + gained
        slope = tl.load(lights + sample, present, 0.0) * (tl.load(d_weights + sample, present, 0.0) - behind)
        tl.store(d_alphas + sample, slope, present)
        done, carried = done + _STRETCH, _last(behind)


@kernel(warps=_WARPS)
def _sums(weights: Unaligned, values: Unaligned, starts: Unaligned, sums: Unaligned, channels: int) -> None:
    ray, first, length = _own_ray(starts)
    channel = 0
    while channel <= channels:
        done, total = 0, 0.0
        while done < length:
            sample, present = first + _stretch(done), _stretch(done) < length
            value = tl.load(values + sample * channels + channel, present & (channel < channels), 1.0)
            total += tl.sum(tl.load(weights + sample, present, 0.0) * value)
            done += _STRETCH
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
    ray, first, length = _own_ray(starts)
    own_slopes = d_sums + ray * (channels + 1)
    done, of_weights = 0, tl.load(own_slopes + channels)
    while done < length:
        sample, present = first + _stretch(done), _stretch(done) < length
        weight = tl.load(weights + sample, present, 0.0)
        channel, d_weight = 0, tl.zeros_like(weight) + of_weights
        while channel < channels:
            d_sum, at = tl.load(own_slopes + channel), sample * channels + channel
            d_weight += d_sum * tl.load(values + at, present, 0.0)
            tl.store(d_values + at, d_sum * weight, present)
            channel += 1
        tl.store(d_weights + sample, d_weight, present)
        done += _STRETCH


@kernel(warps=_WARPS)
def _distortion(
    weights: Unaligned, middles: Unaligned, widths: Unaligned, starts: Unaligned, slopes: Unaligned
) -> None:
    """`mass` and `moment` are those of the samples so far, less those of the rest."""
    _ray, first, length = _own_ray(starts)
    origin = tl.load(middles + first, length > 0, 0.0)  # measuring from here loses less to rounding
    done, mass, moment = 0, 0.0, 0.0
    while done < length:
        sample, present = first + _stretch(done), _stretch(done) < length
        weight, middle = tl.load(weights + sample, present, 0.0), tl.load(middles + sample, present, 0.0) - origin
        done, mass, moment = done + _STRETCH, mass - tl.sum(weight), moment - tl.sum(weight * middle)
    done = 0
    while done < length:
        sample, present = first + _stretch(done), _stretch(done) < length
        weight, middle = tl.load(weights + sample, present, 0.0), tl.load(middles + sample, present, 0.0) - origin
        masses, moments = mass + 2.0 * tl.cumsum(weight), moment + 2.0 * tl.cumsum(weight * middle)
        within = weight * tl.load(widths + sample, present, 0.0) * (2 / 3)
        tl.store(slopes + sample, 2.0 * (middle * masses - moments) + within, present)
        done, mass, moment = done + _STRETCH, _last(masses), _last(moments)


def weights(alphas: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(alphas), torch.empty_like(alphas)
    _weights(alphas, starts, *results, programs=len(starts) - 1)
    return results


def weights_backward(alphas: Tensor, lights: Tensor, starts: Tensor, d_weights: Tensor) -> Tensor:
    d_alphas = torch.empty_like(alphas)
    _weights_backward(alphas, lights, starts, d_weights, d_alphas, programs=len(starts) - 1)
    return d_alphas


def sums(weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    rays, channels = len(starts) - 1, values.shape[1]
    results = weights.new_empty(rays, channels + 1)
    _sums(weights, values, starts, results, channels, programs=rays)
    return results


def sums_backward(weights: Tensor, values: Tensor, starts: Tensor, d_sums: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(weights), torch.empty_like(values)
    _sums_backward(weights, values, starts, d_sums, *results, values.shape[1], programs=len(starts) - 1)
    return results


def distortion_slopes(weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor:
    slopes = torch.empty_like(weights)
    _distortion(weights, middles, widths, starts, slopes, programs=len(starts) - 1)
    return slopes
