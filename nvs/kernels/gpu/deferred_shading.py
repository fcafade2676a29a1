"""This is deferred shading and its losses on the GPU. Compositing has a warp for each ray, and the loss a thread."""

import torch
import triton.language as tl
from torch import Tensor

from nvs.geometry.sh import sh_basis
from nvs.kernels.field_layout import (
    ALPHA,
    COLOR,
    COLOR_LOSS,
    COUNTED,
    D_LOG_GAINS,
    D_VIGNETTING,
    DEPTH_LOSS,
    DEPTH_WEIGHT,
    DISTORTION_LOSS,
    MASK,
    PIXEL,
    RANDOMNESS,
    RAY_STATS,
    SHADING_FEATURES,
    SPARSE_DEPTH,
    SQUARED_ERROR,
    SQUARED_RADIUS,
    VIEW,
    FieldSamples,
)
from nvs.kernels.formulas.exposure import gain
from nvs.kernels.formulas.operations import Lanes
from nvs.kernels.formulas.rays import interval
from nvs.kernels.formulas.volume_rendering import FAINT_ALPHA, channel_loss, depth_closeness, robust_depth_loss
from nvs.kernels.gpu.compositing import program_ray
from nvs.kernels.gpu.runtime.jit import Pointer, Unaligned, ceil_div, kernel
from nvs.kernels.gpu.runtime.memory import program_items

_CHUNK = 16  # samples
_RAYS = 256  # of one program of the loss


def _features(outputs: Pointer, sample: Lanes, valid: Lanes) -> Lanes:
    column = tl.arange(0, SHADING_FEATURES)[None, :]
    return tl.load(outputs + (sample[:, None] * SHADING_FEATURES + column), valid[:, None] & (column > 0), 1.0)


@kernel(warps=1)
def _composite(
    weights: Unaligned,
    outputs: Unaligned,
    starts: Unaligned,
    rays: Unaligned,
    inputs: Unaligned,
    alphas: Unaligned,
    count: int,
) -> None:
    ray, first, length = program_ray(starts)
    column, done, terms = tl.arange(0, SHADING_FEATURES), 0, tl.zeros((_CHUNK, SHADING_FEATURES), tl.float32)
    while done < length:
        sample, valid = first + done + tl.arange(0, _CHUNK), done + tl.arange(0, _CHUNK) < length
        terms += _features(outputs, sample, valid) * tl.load(weights + sample, valid, 0.0)[:, None]
        done += _CHUNK
    total, at = tl.sum(terms, 0), rays + (ray + count * 3)
    alpha = tl.sum(tl.where(column == 0, total, 0.0))
    basis, harmonics = sh_basis((tl.load(at), tl.load(at + count), tl.load(at + count * 2))), tl.zeros_like(total)
    for term in tl.static_range(SHADING_FEATURES):
        harmonics = tl.where(column == term, basis[term], harmonics)
    tl.store(inputs + (ray * (2 * SHADING_FEATURES) + column), total / (alpha + FAINT_ALPHA))
    tl.store(inputs + (ray * (2 * SHADING_FEATURES) + SHADING_FEATURES + column), harmonics)
    tl.store(alphas + ray, alpha)


@kernel(warps=8)
def _color_loss(
    logits: Unaligned,
    alphas: Unaligned,
    pixels: Unaligned,
    noise: Unaligned,
    exposures: Unaligned,
    schedule: Unaligned,
    d_logits: Unaligned,
    d_alphas: Unaligned,
    stats: Unaligned,
    count: int,
    views: int,
    eps: float,
    scale: float,
) -> None:
    ray = program_items(_RAYS)
    pixel, valid = pixels + ray * PIXEL, ray < count
    view, mask = tl.load(pixel + VIEW, valid, 0.0).to(tl.int32), tl.load(pixel + MASK, valid, 0.0)
    radius, clear = tl.load(pixel + SQUARED_RADIUS, valid, 0.0), 1.0 - tl.load(pixel + ALPHA, valid, 0.0)
    alpha, k1, k2 = (
        tl.load(alphas + ray, valid, 0.0),
        tl.load(exposures + views * 3),
        tl.load(exposures + views * 3 + 1),
    )
    zero = tl.zeros((_RAYS,), tl.float32)
    loss, squared, d_alpha, d_log_gains = zero, zero, zero, zero
    for channel in tl.static_range(3):
        factor = gain(tl.load(exposures + (view + views * channel)), k1, k2, radius)
        background = (tl.load(noise + (ray + count * channel), valid, 0.0) - 0.5) * tl.load(schedule + RANDOMNESS) + 0.5
        target = tl.load(pixel + (COLOR + channel), valid, 0.0) + clear * background
        own = channel_loss(
            tl.load(logits + (ray * 3 + channel), valid, 0.0), alpha, factor, background, target, mask, eps
        )
        loss, squared, d_alpha, d_log_gains = loss + own[0], squared + own[1], d_alpha + own[3], d_log_gains + own[4]
        tl.store(d_logits + (ray * 3 + channel), own[2] * scale, valid)
        tl.store(stats + (ray + count * (D_LOG_GAINS + channel)), own[4] * scale, valid)
    tl.store(d_alphas + ray, d_alpha * scale, valid)
    tl.store(stats + (ray + count * COLOR_LOSS), loss * scale, valid)
    tl.store(stats + (ray + count * SQUARED_ERROR), squared / 3.0, valid)
    tl.store(stats + (ray + count * COUNTED), mask + 1e-9, valid)
    tl.store(stats + (ray + count * D_VIGNETTING), d_log_gains * scale * radius, valid)
    tl.store(stats + (ray + count * (D_VIGNETTING + 1)), d_log_gains * scale * radius * radius, valid)


def _closeness(middles: Pointer, widths: Pointer, sample: Lanes, valid: Lanes, half_way: Lanes, target: Lanes) -> Lanes:
    distance, length = interval(tl.load(middles + sample, valid, 0.0), tl.load(widths + sample, valid, 0.0), half_way)
    return tl.where(valid & (target > 0.0), depth_closeness(distance, length, target), 0.0)


@kernel(warps=1)
def _composite_backward(
    starts: Unaligned,
    middles: Unaligned,
    widths: Unaligned,
    outputs: Unaligned,
    weights: Unaligned,
    inputs: Unaligned,
    alphas: Unaligned,
    d_inputs: Unaligned,
    d_alphas: Unaligned,
    pixels: Unaligned,
    schedule: Unaligned,
    d_distortions: Unaligned,
    d_weights: Unaligned,
    d_features: Unaligned,
    norms: Unaligned,
    stats: Unaligned,
    half_way: float,
    radius: float,
    distortion_weight: float,
    count: int,
) -> None:
    ray, first, length = program_ray(starts)
    pixel, column = pixels + ray * PIXEL, tl.arange(0, SHADING_FEATURES)
    target = tl.load(pixel + SPARSE_DEPTH) / radius
    depth_scale = tl.where(target > 0.0, tl.load(schedule + DEPTH_WEIGHT) * tl.load(pixel + MASK) / count, 0.0)
    done, likelihood = 0, 0.0
    while done < tl.where(depth_scale > 0.0, length, 0):
        sample, valid = first + done + tl.arange(0, _CHUNK), done + tl.arange(0, _CHUNK) < length
        closeness = _closeness(middles, widths, sample, valid, half_way, target)
        done, likelihood = done + _CHUNK, likelihood + tl.sum(closeness * tl.load(weights + sample, valid, 0.0))
    depth_loss, depth_slope = robust_depth_loss(likelihood)

    at = ray * (2 * SHADING_FEATURES) + column
    grad, mean = tl.load(d_inputs + at) / (tl.load(alphas + ray) + FAINT_ALPHA), tl.load(inputs + at)
    norm, done, distortion = tl.sqrt(tl.sum(tl.where(column > 0, grad * grad, 0.0))), 0, 0.0
    while done < length:
        sample, valid = first + done + tl.arange(0, _CHUNK), done + tl.arange(0, _CHUNK) < length
        weight = tl.load(weights + sample, valid, 0.0)
        own = tl.load(d_distortions + sample, valid, 0.0) * (distortion_weight / count)
        by_color = tl.sum((_features(outputs, sample, valid) - mean[None, :]) * grad[None, :], 1) + tl.load(
            d_alphas + ray
        )
        by_depth = _closeness(middles, widths, sample, valid, half_way, target) * (depth_slope * depth_scale)
        tl.store(d_weights + sample, own + by_color + by_depth, valid)
        tl.store(norms + sample, weight * norm, valid)
        done, distortion = done + _CHUNK, distortion + tl.sum(own * weight)
    tl.store(d_features + (ray * SHADING_FEATURES + column), grad)
    tl.store(stats + (ray + count * DISTORTION_LOSS), distortion * 0.5)
    tl.store(stats + (ray + count * DEPTH_LOSS), depth_loss * depth_scale)


def composite_features(samples: FieldSamples, weights: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    count = rays.shape[1]
    results = rays.new_empty(count, 2 * SHADING_FEATURES), rays.new_empty(count)
    _composite(weights, samples.outputs, samples.starts, rays, *results, count, programs=count)
    return results


def color_loss(
    logits: Tensor, alphas: Tensor, pixels: Tensor, noise: Tensor, exposures: Tensor, schedule: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(alphas)
    results = torch.empty_like(logits), torch.empty_like(alphas), alphas.new_empty(RAY_STATS, count)
    settings = count, len(exposures) // 3, eps, 1 / (3 * count)
    _color_loss(
        logits, alphas, pixels, noise, exposures, schedule, *results, *settings, programs=ceil_div(count, _RAYS)
    )
    return results


def composite_features_backward(
    samples: FieldSamples,
    weights: Tensor,
    shaded: tuple[Tensor, Tensor, Tensor, Tensor],
    pixels: Tensor,
    schedule: Tensor,
    settings: tuple[float, float, float],
    d_distortions: Tensor,
    stats: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    results = torch.empty_like(weights), pixels.new_empty(len(pixels), SHADING_FEATURES), torch.empty_like(weights)
    given = samples.starts, samples.middles, samples.widths, samples.outputs, weights, *shaded, pixels, schedule
    _composite_backward(*given, d_distortions, *results, stats, *settings, len(pixels), programs=len(pixels))
    return results
