"""This workload sends small fixed inputs through the kernels of a fused step. A GPU that fails it does without them."""

from functools import cache

import torch
from torch import Tensor

from nvs import progress
from nvs.kernels import field_layout as layout
from nvs.kernels.backends import backend_for
from nvs.kernels.field_layout import SHADING_FEATURES, FieldSamples, HashField, Marching, SampleGradients
from nvs.kernels.ops.field_step import cast_rays, evaluate_bins, march_field, pick_samples
from nvs.kernels.ops.marching import clearance_grid
from nvs.kernels.selftest.compare import RandomInputs, find_fault

_VIEWS, _BINS = 3, 19


def has_fused_step(device: torch.device) -> bool:
    return device.type == "cpu" or not fused_step_fault(device)


@cache
def fused_step_fault(device: torch.device) -> str | None:
    """Compare these kernels with the CPU's, once in a process, and say what is wrong."""
    fault = find_fault("a field's fused step", device, run_fused_step_kernels)
    if fault:
        progress.note(f"Using slower, separate operations for the field. {fault}")
    return fault


def run_fused_step_kernels(device: torch.device, count: int = 21) -> dict[str, Tensor]:
    """Return the results of each kernel for `count` rays, on the CPU. The network is float32 on every device."""
    rng = RandomInputs(device)
    pixels, schedule = rng.uniform(count, layout.PIXEL), rng.uniform(layout.SCHEDULE) + 0.5
    pixels[:, layout.VIEW] = (pixels[:, layout.VIEW] * _VIEWS).floor()
    cast, views = cast_rays(pixels, rng.uniform(_VIEWS, 4, 4), rng.uniform(4) + 0.5, schedule)
    rays = torch.cat([rng.uniform(3, count) * 2 - 2, rng.uniform(3, count), rng.uniform(1, count) / 16])
    levels, entries = layout.grid_levels((2, 3, 5, 9), 256)
    network = rng.signs(SHADING_FEATURES**2), (SHADING_FEATURES,) * 2, False, SHADING_FEATURES
    field = HashField(rng.uniform(entries, layout.FEATURES) - 0.5, levels.to(device), *network, 2.0, 1.5)
    samples = evaluate_bins(field, rays, (rng.uniform(count, _BINS + 1) + 0.5).cumsum(1) / (2 * _BINS))
    results = {"rays": cast, "views of the rays": views} | {f"binned {k}": v for k, v in samples._asdict().items()}
    results |= _marching(rng, field._replace(half_way=0.0), rays) | _shading(rng, samples, rays, pixels, schedule)
    results |= _picking(rng, field, samples, rays)
    return {name: values.cpu() for name, values in results.items()}


def _marching(rng: RandomInputs, field: HashField, rays: Tensor) -> dict[str, Tensor]:
    """Devices differ in the transparent samples that they list, so only the composited features are compared."""
    marching, backend = Marching(clearance_grid(rng.uniform(8, 8, 8) < 0.5), 0.125, 0.125, 1e-6), backend_for(rays)
    samples, _ = march_field(field, rays, rng.uniform(rays.shape[1]), marching)
    inputs, alphas = backend.composite_features(samples, backend.ray_weights(samples.alphas, samples.starts)[0], rays)
    return {"marched features": inputs, "marched alphas": alphas}


def _shading(
    rng: RandomInputs, samples: FieldSamples, rays: Tensor, pixels: Tensor, schedule: Tensor
) -> dict[str, Tensor]:
    backend, count, weights = backend_for(rays), len(pixels), rng.uniform(len(samples.alphas)) / _BINS
    inputs, alphas = backend.composite_features(samples, weights, rays)
    given = rng.uniform(count, 3) * 4 - 2, alphas, pixels, rng.uniform(3, count), rng.uniform(3 * _VIEWS + 2) - 0.5
    d_logits, d_alphas, stats = backend.color_loss(*given, schedule, 0.5)
    shaded = inputs, alphas, rng.signs(*inputs.shape), d_alphas
    d_weights, d_features, norms = backend.composite_features_backward(
        samples, weights, shaded, pixels, schedule, (1.5, 1.0, 4.0), rng.uniform(len(weights)), stats
    )
    grads = {"logits": d_logits, "alphas": d_alphas, "weights": d_weights, "features": d_features}
    results = {f"gradient of the shading by its {name}": values for name, values in grads.items()}
    results |= {f"row {row} of the rays' statistics": values for row, values in enumerate(stats)}
    return results | {"composited features": inputs, "norm of the features' gradient": norms}


def _picking(rng: RandomInputs, field: HashField, samples: FieldSamples, rays: Tensor) -> dict[str, Tensor]:
    """Spare picks have no gradient, so devices must agree on sums that are weighted by it."""
    total, d_features = len(samples.alphas), rng.uniform(rays.shape[1], SHADING_FEATURES)
    grads = SampleGradients(rng.uniform(total), rng.uniform(total), d_features, rng.uniform(total) ** 4 * 8)
    picked = pick_samples(field, rays, samples._replace(slopes=rng.uniform(total)), grads, total // 2, rng.uniform(1))
    facts = torch.stack([picked.rays, picked.distances, *picked.points, picked.footprints])
    sums = (facts[..., None] * picked.d_outputs).sum(1)
    return {f"weighted sum {row} of the picked samples": values for row, values in enumerate(sums)}
