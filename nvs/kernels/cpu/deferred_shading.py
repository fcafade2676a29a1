"""This is deferred shading and its losses on the CPU. A sample's features are one vector."""

import numpy as np
from torch import Tensor

from nvs.geometry import sh
from nvs.kernels import field_layout as layout
from nvs.kernels.cpu.rays import LANE_NUMBERS, numbers_from
from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, bind, inline
from nvs.kernels.cpu.runtime.memory import Memory, gather, load, load_row, scratch, store, store_row, transpose
from nvs.kernels.cpu.runtime.simd import LANES, Vec, full, lane_sums, truncated, where
from nvs.kernels.field_layout import FieldSamples
from nvs.kernels.formulas import exposure, volume_rendering
from nvs.kernels.formulas import rays as ray_formulas
from nvs.kernels.formulas.operations import Lanes

_JOB = 1024  # rays
_INPUTS = 2 * LANES  # of the colour network
_SQUARE = LANES * LANES
_FAINT_ALPHA = np.float32(volume_rendering.FAINT_ALPHA)

_sh_basis, _gain, _interval = bind(sh.sh_basis), bind(exposure.gain), bind(ray_formulas.interval)
_channel_loss, _closeness = bind(volume_rendering.channel_loss), bind(volume_rendering.depth_closeness)
_robust_depth_loss = bind(volume_rendering.robust_depth_loss)


@inline
def _features(outputs: Memory, sample: int) -> Vec:
    return where(load(LANE_NUMBERS, 0) > 0.0, load(outputs, sample * LANES), 1.0)


@inline
def _first_lane(values: Vec) -> float:
    lanes = scratch(LANES)
    store(lanes, 0, values)
    return lanes[0]


@inline
def _sum(values: Vec) -> float:
    return _first_lane(lane_sums((values,)))


@Kernel
def _composite(
    jobs: Jobs, weights: Memory, outputs: Memory, starts: Memory, rays: Memory, inputs: Memory, alphas: Memory
) -> None:
    square, count = scratch(_SQUARE), len(alphas)
    for job in jobs:
        for first in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            x, y = load_row(rays, 3 * count, first, count), load_row(rays, 4 * count, first, count)
            for term, values in enumerate(_sh_basis((x, y, load_row(rays, 5 * count, first, count)))):
                store(square, term * LANES, values)
            transpose(square, 0, square, 0)
            for ray in range(first, min(first + LANES, count)):
                total = full(0)
                for sample in range(starts[ray], starts[ray + 1]):
                    total += _features(outputs, sample) * weights[np.uint64(sample)]
                alpha = alphas[ray] = _first_lane(total)
                store(inputs, ray * _INPUTS, total * (np.float32(1) / (alpha + _FAINT_ALPHA)))
                store(inputs, ray * _INPUTS + LANES, load(square, (ray - first) * LANES))


@Kernel
def _color_loss(
    jobs: Jobs,
    logits: Memory,
    alphas: Memory,
    pixels: Memory,
    noise: Memory,
    exposures: Memory,
    schedule: Memory,
    eps: float,
    d_logits: Memory,
    d_alphas: Memory,
    stats: Memory,
) -> None:
    count, views, lanes = len(alphas), len(exposures) // 3, scratch(LANES)
    k1, k2, scale = full(exposures[3 * views]), full(exposures[3 * views + 1]), 1 / (3 * count)
    for job in jobs:
        for first in range(job * _JOB, min(job * _JOB + _JOB, count), LANES):
            ray = numbers_from(first, count)
            pixel, alpha = ray * layout.PIXEL, load_row(alphas, 0, first, count)
            view, mask = truncated(gather(pixels, pixel + layout.VIEW)), gather(pixels, pixel + layout.MASK)
            radius, clear = gather(pixels, pixel + layout.SQUARED_RADIUS), 1.0 - gather(pixels, pixel + layout.ALPHA)
            loss = squared = d_alpha = d_log_gains = full(0)
            for channel in range(3):
                gain = _gain(gather(exposures, view + channel * views), k1, k2, radius)
                background = (load_row(noise, channel * count, first, count) - 0.5) * schedule[layout.RANDOMNESS] + 0.5
                target = gather(pixels, pixel + (layout.COLOR + channel)) + clear * background
                own = _channel_loss(gather(logits, ray * 3 + channel), alpha, gain, background, target, mask, full(eps))
                loss, squared, d_alpha, d_log_gains = (
                    loss + own[0],
                    squared + own[1],
                    d_alpha + own[3],
                    d_log_gains + own[4],
                )
                store_row(stats, (layout.D_LOG_GAINS + channel) * count, first, count, own[4] * scale)
                store(lanes, 0, own[2] * scale)
                for lane in range(min(LANES, count - first)):
                    d_logits[np.uint64(3 * (first + lane) + channel)] = lanes[lane]
            store_row(d_alphas, 0, first, count, d_alpha * scale)
            store_row(stats, layout.COLOR_LOSS * count, first, count, loss * scale)
            store_row(stats, layout.SQUARED_ERROR * count, first, count, squared / 3.0)
            store_row(stats, layout.COUNTED * count, first, count, mask + 1e-9)
            store_row(stats, layout.D_VIGNETTING * count, first, count, d_log_gains * scale * radius)
            store_row(stats, (layout.D_VIGNETTING + 1) * count, first, count, d_log_gains * scale * radius * radius)


@inline
def _add_depth_loss(samples: Lanes, first: int, end: int, target: float, scale: float, d_weights: Memory) -> float:
    """Add the gradient of one ray's depth loss, and return that loss."""
    middles, widths, weights, half_way = samples
    likelihood, loss, slope = np.float32(0), full(0), full(0)
    for adding in (False, True):
        for at in range(first, end, LANES):
            distance, length = _interval(load_row(middles, 0, at, end), load_row(widths, 0, at, end), full(half_way))
            closeness = _closeness(distance, length, full(target))
            if adding:
                store_row(d_weights, 0, at, end, load_row(d_weights, 0, at, end) + closeness * slope * scale)
            else:
                likelihood += _sum(closeness * load_row(weights, 0, at, end))
        loss, slope = _robust_depth_loss(full(likelihood))
    return _first_lane(loss * scale)


@Kernel
def _composite_backward(
    jobs: Jobs,
    starts: Memory,
    middles: Memory,
    widths: Memory,
    outputs: Memory,
    weights: Memory,
    inputs: Memory,
    alphas: Memory,
    d_inputs: Memory,
    d_alphas: Memory,
    pixels: Memory,
    schedule: Memory,
    half_way: float,
    radius: float,
    distortion_weight: float,
    d_distortions: Memory,
    d_weights: Memory,
    d_features: Memory,
    norms: Memory,
    stats: Memory,
) -> None:
    count = len(alphas)
    distortion_scale = np.float32(distortion_weight / count)
    for job in jobs:
        for ray in range(job * _JOB, min(job * _JOB + _JOB, count)):
            # The features were divided by alpha, so a weight moves them by its own sample's difference from their mean.
            grad = load(d_inputs, ray * _INPUTS) * (np.float32(1) / (alphas[ray] + _FAINT_ALPHA))
            store(d_features, ray * LANES, grad)
            mean, passed_on = load(inputs, ray * _INPUTS), where(load(LANE_NUMBERS, 0) > 0.0, grad, 0.0)
            norm, distortion = np.sqrt(_sum(passed_on * passed_on)), np.float32(0)
            for sample in range(starts[ray], starts[ray + 1]):
                at = np.uint64(sample)
                own = d_distortions[at] * distortion_scale
                d_weights[at] = own + d_alphas[ray] + _sum(grad * (_features(outputs, sample) - mean))
                norms[at], distortion = weights[at] * norm, distortion + own * weights[at]
            pixel, depth_loss = pixels[ray * layout.PIXEL :], np.float32(0)
            if pixel[layout.SPARSE_DEPTH] > 0 and schedule[layout.DEPTH_WEIGHT] > 0:
                target, scale = (
                    pixel[layout.SPARSE_DEPTH] / radius,
                    schedule[layout.DEPTH_WEIGHT] * pixel[layout.MASK] / count,
                )
                samples = middles, widths, weights, half_way
                depth_loss = _add_depth_loss(samples, starts[ray], starts[ray + 1], target, scale, d_weights)
            # A quadratic form is half of the weights times its gradient.
            stats[layout.DISTORTION_LOSS * count + ray], stats[layout.DEPTH_LOSS * count + ray] = (
                distortion / 2,
                depth_loss,
            )


def composite_features(samples: FieldSamples, weights: Tensor, rays: Tensor) -> tuple[Tensor, Tensor]:
    count = rays.shape[1]
    results = buffers.empty(count, _INPUTS), buffers.empty(count)
    _composite(weights, samples.outputs, samples.starts, rays, *results, jobs=-(-count // _JOB))
    return results


def color_loss(
    logits: Tensor, alphas: Tensor, pixels: Tensor, noise: Tensor, exposures: Tensor, schedule: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    count = len(alphas)
    results = buffers.empty(count, 3), buffers.empty(count), buffers.empty(layout.RAY_STATS, count)
    _color_loss(logits, alphas, pixels, noise, exposures, schedule, eps, *results, jobs=-(-count // _JOB))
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
    results = buffers.empty(len(weights)), buffers.empty(len(pixels), LANES), buffers.empty(len(weights))
    given = samples.starts, samples.middles, samples.widths, samples.outputs, weights, *shaded, pixels, schedule
    _composite_backward(*given, *settings, d_distortions, *results, stats, jobs=-(-len(pixels) // _JOB))
    return results
