"""This is volume rendering on the CPU. Each kernel is a short scan along a ray, and is bound by memory."""

import numpy as np
from torch import Tensor

from nvs.kernels.cpu.runtime import buffers
from nvs.kernels.cpu.runtime.jit import Jobs, Kernel, inline
from nvs.kernels.cpu.runtime.memory import Memory
from nvs.kernels.field_layout import MIN_RAY_TRANSMITTANCE

_JOB = 1024  # rays
_ZERO, _ONE = np.float32(0), np.float32(1)
_MIN_TRANSMITTANCE = np.float32(MIN_RAY_TRANSMITTANCE)


@inline
def _rays(job: int, starts: Memory) -> range:
    return range(job * _JOB, min(job * _JOB + _JOB, len(starts) - 1))


@inline
def _samples(ray: int, starts: Memory) -> range:
    return range(np.uint64(starts[ray]), np.uint64(starts[ray + 1]))  # unsigned indices need no test for their sign


def _jobs(starts: Tensor) -> int:
    return -(-(len(starts) - 1) // _JOB)


@Kernel
def _weights(jobs: Jobs, alphas: Memory, starts: Memory, weights: Memory, transmittances: Memory) -> None:
    for job in jobs:
        for ray in _rays(job, starts):
            transmittance = _ONE
            for sample in _samples(ray, starts):
                transmittances[sample], weights[sample] = transmittance, transmittance * alphas[sample]
                transmittance = _ZERO if transmittance < _MIN_TRANSMITTANCE else transmittance * (_ONE - alphas[sample])


@Kernel
def _weights_backward(
    jobs: Jobs, alphas: Memory, transmittances: Memory, starts: Memory, d_weights: Memory, d_alphas: Memory
) -> None:
    for job in jobs:
        for ray in _rays(job, starts):
            behind = _ZERO  # This is the loss's gradient by the transmittance past this sample.
            for signed in range(starts[ray + 1] - 1, starts[ray] - 1, -1):
                sample = np.uint64(signed)
                d_alphas[sample] = transmittances[sample] * (d_weights[sample] - behind)
                behind = behind * (_ONE - alphas[sample]) + alphas[sample] * d_weights[sample]


@Kernel
def _sums(jobs: Jobs, weights: Memory, values: Memory, channels: int, starts: Memory, sums: Memory) -> None:
    for job in jobs:
        for ray in _rays(job, starts):
            for channel in range(channels + 1):
                total = _ZERO
                for sample in _samples(ray, starts):
                    at = sample * np.uint64(channels) + np.uint64(channel)
                    total += weights[sample] * (values[at] if channel < channels else _ONE)
                sums[ray * (channels + 1) + channel] = total


@Kernel
def _sums_backward(
    jobs: Jobs,
    weights: Memory,
    values: Memory,
    channels: int,
    starts: Memory,
    d_sums: Memory,
    d_weights: Memory,
    d_values: Memory,
) -> None:
    for job in jobs:
        for ray in _rays(job, starts):
            for sample in _samples(ray, starts):
                d_weights[sample] = d_sums[ray * (channels + 1) + channels]
            for channel in range(channels):
                d_sum = d_sums[ray * (channels + 1) + channel]
                for sample in _samples(ray, starts):
                    at = sample * np.uint64(channels) + np.uint64(channel)
                    d_weights[sample] += d_sum * values[at]
                    d_values[at] = d_sum * weights[sample]


@Kernel
def _distortion(jobs: Jobs, weights: Memory, middles: Memory, widths: Memory, starts: Memory, grads: Memory) -> None:
    for job in jobs:
        for ray in _rays(job, starts):
            mass = moment = 0.0  # These sum over the samples before this one, less those after it.
            for sample in _samples(ray, starts):
                mass, moment = mass - weights[sample], moment - np.float64(weights[sample]) * middles[sample]
            for sample in _samples(ray, starts):
                grads[sample] = 2 * (middles[sample] * mass - moment) + 2 / 3 * weights[sample] * widths[sample]
                mass, moment = mass + 2.0 * weights[sample], moment + 2.0 * weights[sample] * middles[sample]


def ray_weights(alphas: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    results = buffers.empty(len(alphas)), buffers.empty(len(alphas))
    _weights(alphas, starts, *results, jobs=_jobs(starts))
    return results


def ray_weights_backward(alphas: Tensor, transmittances: Tensor, starts: Tensor, d_weights: Tensor) -> Tensor:
    d_alphas = buffers.empty(len(alphas))
    _weights_backward(alphas, transmittances, starts, d_weights, d_alphas, jobs=_jobs(starts))
    return d_alphas


def ray_sums(weights: Tensor, values: Tensor, starts: Tensor) -> Tensor:
    results = buffers.empty(len(starts) - 1, values.shape[1] + 1)
    _sums(weights, values, values.shape[1], starts, results, jobs=_jobs(starts))
    return results


def ray_sums_backward(weights: Tensor, values: Tensor, starts: Tensor, d_sums: Tensor) -> tuple[Tensor, Tensor]:
    results = buffers.empty(*weights.shape), buffers.empty(*values.shape)
    _sums_backward(weights, values, values.shape[1], starts, d_sums, *results, jobs=_jobs(starts))
    return results


def distortion_grads(weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor:
    grads = buffers.empty(len(weights))
    _distortion(weights, middles, widths, starts, grads, jobs=_jobs(starts))
    return grads
