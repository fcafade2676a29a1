"""This workload sends small fixed inputs through the kernels that all fields share."""

from collections.abc import Iterable

import torch
from torch import Tensor

from nvs.kernels.field_layout import FEATURES, grid_levels
from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.compositing import distortion_loss, ray_sums, ray_weights
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.kernels.ops.marching import clearance_grid, march
from nvs.kernels.ops.mlp import mlp, run_mlp
from nvs.kernels.ops.proposal import interlevel_loss, resample
from nvs.kernels.ops.rmsprop import sparse_rmsprop_step
from nvs.kernels.selftest.compare import RandomInputs, both_passes

Network = tuple[tuple[int, ...], bool]  # an MLP's widths, and whether it is `mixed`. A GPU compiles each apart.

NETWORKS: tuple[Network, ...] = (((32, 64, 16), True), ((32, 64, 64, 16), True), ((16, 16, 16), True))


def run_field_kernels(
    device: torch.device, networks: Iterable[Network] = NETWORKS, rays: int = 21
) -> dict[str, Tensor]:
    """Return the results of each kernel's passes, on the CPU.

    Rounding does not build up, because no kernel's input is another's result, except for marching's exact samples.
    """
    rng = RandomInputs(device)
    with torch.enable_grad():
        results = _marching(rng, rays)
        starts, samples = results["list of starts"], len(results["list of rays"])
        results |= _hash_grid(rng, samples) | _compositing(rng, starts, samples) | _histograms(rng, rays)
        for network in networks:
            results |= run_mlp(mlp, rng, samples, *network)
    results |= _adam(rng, samples) | _rmsprop(rng, samples)
    return {name: values.detach().cpu() for name, values in results.items()}


def _marching(rng: RandomInputs, rays: int) -> dict[str, Tensor]:
    occupied = rng.uniform(32, 32, 32) < 0.5
    occupied[:20] = False
    origins, strides = rng.uniform(3, rays) * 16, rng.uniform(3, rays) - 0.25
    strides[2] += 1
    starts, owners, numbers = march(clearance_grid(occupied), origins, strides / 8, (rng.uniform(rays) * 400).int())
    return {"list of starts": starts, "list of rays": owners, "list of steps": numbers}


def _hash_grid(rng: RandomInputs, samples: int) -> dict[str, Tensor]:
    levels, entries = grid_levels((2, 8, 32, 128), 1024)
    levels, footprints = levels.to(rng.device), rng.uniform(samples) / 16
    return both_passes(
        rng,
        "hash grid",
        lambda table, points: hash_encode(table, levels, points, footprints),
        table=rng.uniform(entries, FEATURES) - 0.5,
        points=rng.uniform(3, samples),
    )


def _compositing(rng: RandomInputs, starts: Tensor, samples: int) -> dict[str, Tensor]:
    alphas, values, widths = rng.uniform(samples), rng.uniform(samples, 3), rng.uniform(samples) / 16
    middles = torch.arange(samples, device=rng.device) / samples
    return (
        both_passes(rng, "blending", lambda alphas: ray_weights(alphas, starts), alphas=alphas)
        | both_passes(rng, "ray sum", lambda *both: ray_sums(both[0], both[1], starts), weights=alphas, values=values)
        | both_passes(rng, "distortion", lambda own: distortion_loss(own, middles, widths, starts), weights=alphas)
    )


def _histograms(rng: RandomInputs, rays: int) -> dict[str, Tensor]:
    edges, weights = (rng.uniform(rays, 20) + 0.5).cumsum(1) * 2, rng.uniform(rays, 19)
    edges_hat, bounds = (rng.uniform(rays, 41) + 0.5).cumsum(1), rng.uniform(rays, 40) / 4
    return {"resampling": resample(edges_hat, bounds, 19, rng.uniform(rays), 0.01)} | both_passes(
        rng, "interlevel loss", lambda bounds: interlevel_loss(edges, weights, edges_hat, bounds), proposal=bounds
    )


def _adam(rng: RandomInputs, count: int) -> dict[str, Tensor]:
    values, gradient, first, second = rng.uniform(count), rng.signs(count), *rng.uniform(2, count)
    first, second = first.clone(), second.clone()
    sparse_adam_step(values, gradient, first, second, 1.0, 0.1)
    return {"sparse Adam step": torch.stack([values, gradient, first, second])}


def _rmsprop(rng: RandomInputs, entries: int) -> dict[str, Tensor]:
    table, gradient, moments = rng.uniform(entries, FEATURES), rng.signs(entries, FEATURES), rng.uniform(entries)
    sparse_rmsprop_step(table, gradient, moments, 1.0, 0.1)
    return {"sparse RMSProp step": torch.cat([table, gradient, moments[:, None]], 1)}
