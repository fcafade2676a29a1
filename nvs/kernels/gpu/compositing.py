"""Volume rendering on the GPU. Blocks are [rays, samples]: a warp scans a stretch of a ray, and carries the rest on."""

import torch
import triton.language as tl
from torch import Tensor

from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.gpu.access import own_items
from nvs.kernels.gpu.compiling import Pointer, Unaligned, kernel, pieces

_RAYS = 16  # of one program
_STRETCH = 32  # samples
_WARPS = 8
_DARK = 1e-12  # less light than this is none, as on the CPU, so that what is hidden gets no gradient


def _own_rays(starts: Pointer, rays: int) -> Lanes:
    """Their numbers, first samples and numbers of samples, each [_RAYS, 1]; and the greatest of those numbers."""
    ray = own_items(_RAYS)[:, None]
    first = tl.load(starts + ray, ray < rays, 0)
    length = tl.load(starts + ray + 1, ray < rays, 0) - first
    return ray, first.to(tl.int64), length, tl.max(length)


def _stretch(done: Lanes) -> Lanes:
    return done + tl.arange(0, _STRETCH)[None, :]


def _total(values: Lanes) -> Lanes:
    return tl.sum(values, 1, keep_dims=True)


def _last(values: Lanes) -> Lanes:
    return _total(tl.where(_stretch(0) == _STRETCH - 1, values, 0.0))


@kernel(warps=_WARPS)
def _weights(alphas: Unaligned, starts: Unaligned, weights: Unaligned, lights: Unaligned, rays: int) -> None:
    _ray, first, length, longest = _own_rays(starts, rays)
    done, carried = 0, tl.full((_RAYS, 1), 1.0, tl.float32)
    while done < longest:
        sample, present = first + _stretch(done), _stretch(done) < length
        light = carried * tl.cumprod(1.0 - tl.load(alphas + sample - 1, present & (_stretch(done) > 0), 0.0), 1)
        light = tl.where(light < _DARK, 0.0, light)
        tl.store(lights + sample, light, present)
        tl.store(weights + sample, light * tl.load(alphas + sample, present, 0.0), present)
        done, carried = done + _STRETCH, _last(light)


def _in_front(far_passed: Lanes, far_gained: Lanes, near_passed: Lanes, near_gained: Lanes) -> Lanes:
    """Two layers as one: the share of light that passes both, and what the loss gains from the rest."""
    return far_passed * near_passed, far_gained * near_passed + near_gained


@kernel(warps=_WARPS)
def _weights_backward(
    alphas: Unaligned, lights: Unaligned, starts: Unaligned, d_weights: Unaligned, d_alphas: Unaligned, rays: int
) -> None:
    """From the far end of each ray, which needs no division by 1 - alpha."""
    _ray, first, length, longest = _own_rays(starts, rays)
    done, carried = 0, tl.zeros((_RAYS, 1), tl.float32)
    while done < longest:
        sample, present = first + length - 1 - _stretch(done), _stretch(done) < length
        followed = present & (_stretch(done) > 0)
        next_alpha = tl.load(alphas + sample + 1, followed, 0.0)
        layers = 1.0 - next_alpha, next_alpha * tl.load(d_weights + sample + 1, followed, 0.0)
        passed, gained = tl.associative_scan(layers, 1, _in_front)
        behind = carried * passed + gained
        slope = tl.load(lights + sample, present, 0.0) * (tl.load(d_weights + sample, present, 0.0) - behind)
        tl.store(d_alphas + sample, slope, present)
        done, carried = done + _STRETCH, _last(behind)


@kernel(warps=_WARPS)
def _sums(weights: Unaligned, values: Unaligned, starts: Unaligned, sums: Unaligned, rays: int, channels: int) -> None:
    ray, first, length, longest = _own_rays(starts, rays)
    channel = 0
    while channel <= channels:
        done, terms = 0, tl.zeros((_RAYS, _STRETCH), tl.float32)
        while done < longest:
            sample, present = first + _stretch(done), _stretch(done) < length
            value = tl.load(values + sample * channels + channel, present & (channel < channels), 1.0)
            terms += tl.load(weights + sample, present, 0.0) * value
            done += _STRETCH
        tl.store(sums + ray * (channels + 1) + channel, _total(terms), ray < rays)
        channel += 1


@kernel(warps=_WARPS)
def _sums_backward(
    weights: Unaligned,
    values: Unaligned,
    starts: Unaligned,
    d_sums: Unaligned,
    d_weights: Unaligned,
    d_values: Unaligned,
    rays: int,
    channels: int,
) -> None:
    ray, first, length, longest = _own_rays(starts, rays)
    own_slopes = d_sums + ray * (channels + 1)
    done, of_weights = 0, tl.load(own_slopes + channels, ray < rays, 0.0)
    while done < longest:
        sample, present = first + _stretch(done), _stretch(done) < length
        weight = tl.load(weights + sample, present, 0.0)
        channel, d_weight = 0, tl.zeros_like(weight) + of_weights
        while channel < channels:
            d_sum, at = tl.load(own_slopes + channel, ray < rays, 0.0), sample * channels + channel
            d_weight += d_sum * tl.load(values + at, present, 0.0)
            tl.store(d_values + at, d_sum * weight, present)
            channel += 1
        tl.store(d_weights + sample, d_weight, present)
        done += _STRETCH


@kernel(warps=_WARPS)
def _distortion(
    weights: Unaligned, middles: Unaligned, widths: Unaligned, starts: Unaligned, slopes: Unaligned, rays: int
) -> None:
    """`mass` and `moment` are those of the samples so far, less those of the rest."""
    _ray, first, length, longest = _own_rays(starts, rays)
    origin = tl.load(middles + first, length > 0, 0.0)  # measuring from here loses less to rounding
    done, mass, moment = 0, tl.zeros_like(origin), tl.zeros_like(origin)
    while done < longest:
        sample, present = first + _stretch(done), _stretch(done) < length
        weight, middle = tl.load(weights + sample, present, 0.0), tl.load(middles + sample, present, 0.0) - origin
        done, mass, moment = done + _STRETCH, mass - _total(weight), moment - _total(weight * middle)
    done = 0
    while done < longest:
        sample, present = first + _stretch(done), _stretch(done) < length
        weight, middle = tl.load(weights + sample, present, 0.0), tl.load(middles + sample, present, 0.0) - origin
        masses, moments = mass + 2.0 * tl.cumsum(weight, 1), moment + 2.0 * tl.cumsum(weight * middle, 1)
        within = weight * tl.load(widths + sample, present, 0.0) * (2 / 3)
        tl.store(slopes + sample, 2.0 * (middle * masses - moments) + within, present)
        done, mass, moment = done + _STRETCH, _last(masses), _last(moments)


def _programs(starts: Tensor) -> int:
    return pieces(len(starts) - 1, _RAYS)


def weights(alphas: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(alphas), torch.empty_like(alphas)
    _weights(alphas, starts, *results, len(starts) - 1, programs=_programs(starts))
    return results


def weights_backward(alphas: Tensor, lights: Tensor, starts: Tensor, d_weights: Tensor) -> Tensor:
    d_alphas = torch.empty_like(alphas)
    _weights_backward(alphas, lights, starts, d_weights, d_alphas, len(starts) - 1, programs=_programs(starts))
    return d_alphas


def sums(weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    rays, channels = len(starts) - 1, values.shape[1]
    results = weights.new_empty(rays, channels + 1)
    _sums(weights, values, starts, results, rays, channels, programs=_programs(starts))
    return results


def sums_backward(weights: Tensor, values: Tensor, starts: Tensor, d_sums: Tensor) -> tuple[Tensor, Tensor]:
    results = torch.empty_like(weights), torch.empty_like(values)
    sizes = len(starts) - 1, values.shape[1]
    _sums_backward(weights, values, starts, d_sums, *results, *sizes, programs=_programs(starts))
    return results


def distortion_slopes(weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor:
    slopes = torch.empty_like(weights)
    _distortion(weights, middles, widths, starts, slopes, len(starts) - 1, programs=_programs(starts))
    return slopes
