"""These compare the kernels of a field's fused step with their references, on any device."""

from dataclasses import replace

import torch

from nvs.kernels import field_layout as layout
from nvs.kernels.field_layout import FieldSamples, HashField, Marching, SampleGradients, grid_levels, weight_count
from nvs.kernels.ops import field_step as ops
from nvs.kernels.ops.marching import clearance_grid
from tests.kernels import field_reference
from tests.kernels import fused_step_reference as reference
from tests.kernels.comparisons import assert_close, noise
from tests.kernels.field_comparisons import random_starts, uniform

_VIEWS = 4


def moved(values, *where):
    """A named tuple whose tensors are on a device, or whose floats have another type."""

    def fits(each):
        return isinstance(each, torch.Tensor) and (each.is_floating_point() or not isinstance(where[0], torch.dtype))

    return type(values)(*(each.to(*where) if fits(each) else each for each in values))


def random_field(outputs, half_way, shift=0.0):
    levels, entries = grid_levels((2, 3, 7, 12), 256)
    weights = noise(weight_count((16, 32, 16)), seed=1) * 0.2
    return HashField(noise(entries, layout.FEATURES), levels, weights, (16, 32, 16), False, outputs, shift, half_way)


def random_rays(count):
    """Most start outside the cube, and most of those hit it."""
    origins = noise(3, count, seed=2) * 1.3
    directions = noise(3, count, seed=3) * 0.6 - origins
    return torch.cat([origins, directions / directions.norm(dim=0), uniform(1, count, seed=4) * 0.05])


def random_pixels(count):
    pixels = uniform(count, layout.PIXEL, seed=5)
    pixels[:, layout.VIEW] = (pixels[:, layout.VIEW] * _VIEWS).floor()
    pixels[:, layout.MASK] = pixels[:, layout.MASK] < 0.8
    pixels[::3, layout.SPARSE_DEPTH] = 0
    return pixels


def random_samples(rays, longest, columns):
    starts = random_starts(rays, longest, 0)
    total = int(starts[-1])
    widths = uniform(total, seed=6) * 0.9 / longest + 1e-4
    middles = torch.cat([ray.cumsum(0) - ray / 2 for ray in widths.split(starts.diff().tolist())])
    alphas = uniform(total, seed=7) ** 2 * min(1, 6 / longest)
    return FieldSamples(starts, middles, widths, alphas, uniform(total, seed=8), noise(total, columns, seed=9))


def owners_of(starts):
    return torch.repeat_interleave(starts.diff().long())


def compare_rays(device, count):
    given = random_pixels(count), noise(_VIEWS, 4, 4), torch.tensor([0.3, -1, 2, 1.7]), uniform(layout.SCHEDULE) + 1
    rays, views = ops.cast_rays(*(each.to(device) for each in given))
    assert_close(rays, reference.rays_of(*(each.double() for each in given[:3]), given[3][layout.BLUR]))
    assert views.tolist() == given[0][:, layout.VIEW].tolist()


def compare_bins(device, count, bins, outputs, half_way):
    field, rays = random_field(outputs, half_way), random_rays(count)
    edges = (uniform(count, bins + 1) + 0.5).cumsum(1) * (0.6 / (bins + 1))
    samples = ops.evaluate_bins(moved(field, device), rays.to(device), edges.to(device))
    assert samples.starts.tolist() == list(range(0, count * bins + 1, bins))
    middles, widths = (edges[:, 1:] + edges[:, :-1]).double().flatten() / 2, edges.double().diff().flatten()
    truth = reference.evaluate(field, rays.double().repeat_interleave(bins, 1), middles, widths)
    for actual, expected in zip(samples[1:], (middles, widths, *truth), strict=True):
        assert_close(actual, expected)


def compare_marched_field(device, count, shift, min_weight):
    """A dense field makes rays end early, and a thin one gives them many samples."""
    field, rays, jitter = random_field(16, 0.0, shift), random_rays(count), uniform(count)
    occupied = (uniform(4, 4, 4) < 0.4).repeat_interleave(4, 0).repeat_interleave(4, 1).repeat_interleave(4, 2)
    marching = Marching(clearance_grid(occupied.to(device)), 0.3, 0.06, min_weight)
    samples, evaluated = ops.march_field(moved(field, device), rays.to(device), jitter.to(device), marching)
    owners, distances = reference.marched(occupied, rays.double(), jitter, 0.3, 0.06)
    widths = torch.full_like(distances, 0.06)
    truth = reference.evaluate(field, rays.double()[:, owners], distances, widths)
    kept = field_reference.ray_weights(truth[0], torch.searchsorted(owners, torch.arange(count + 1))) > min_weight
    samples = moved(samples, "cpu")
    seen = samples.alphas > 0
    assert torch.equal(owners_of(samples.starts)[seen], owners[kept]) and not samples.slopes[~seen].any()
    assert 0 < kept.sum() <= evaluated <= len(owners)
    for actual, expected in zip(samples[1:], (distances, widths, *truth), strict=True):
        assert_close(actual[seen], expected[kept])
    return evaluated / len(owners)


def compare_shading(device, count, longest, half_way):
    """The losses, and their gradients by the samples, the colour network and the exposures."""
    samples, rays, widths = random_samples(count, longest, 16), random_rays(count), (32, 16, 16)
    weights, exposures = noise(weight_count(widths), seed=10) * 0.3, noise(3 * _VIEWS + 2, seed=11) * 0.6
    tensors = random_pixels(count), uniform(3, count, seed=12), exposures, uniform(layout.SCHEDULE) * 0.5 + 0.2
    truth = ops.Supervision(*(each.to(device) for each in tensors), 0.2, 0.3, 2.0)
    ours, network, d_network = (
        moved(samples, device),
        ops.ColorNetwork(weights.to(device), widths, False),
        torch.ones_like(weights, device=device),
    )
    stats, grads = ops.shading_losses(
        ours, half_way, ops.shade(ours, rays.to(device), network), network, truth, d_network
    )
    stats, grads = stats.cpu(), moved(grads, "cpu")

    exact, weights = moved(samples, torch.float64), weights.double()
    truth = replace(truth, **dict(zip(vars(truth), (each.double() for each in tensors), strict=False)))
    leaves = [each.requires_grad_() for each in (exact.alphas, exact.outputs, weights, truth.exposures)]
    losses, squared = reference.ray_losses(exact, half_way, rays.double(), weights, widths, truth)
    d_alphas, d_outputs, d_weights, d_exposures = torch.autograd.grad(losses.sum(), leaves)
    for row, expected in enumerate([*losses, squared, tensors[0][:, layout.MASK]]):
        assert_close(stats[row], expected)
    assert_close(grads.d_alphas, d_alphas)
    assert_close((grads.d_features[owners_of(samples.starts)] * grads.weights[:, None])[:, 1:], d_outputs[:, 1:])
    assert_close(grads.feature_norms, d_outputs.norm(dim=1))
    assert_close(d_network, d_weights + 1)
    by_view = torch.zeros(3, _VIEWS).index_add(1, tensors[0][:, layout.VIEW].long(), stats[layout.D_LOG_GAINS :])
    assert_close(torch.cat([by_view.flatten(), stats[layout.D_VIGNETTING : layout.D_LOG_GAINS].sum(1)]), d_exposures)


def random_gradients(samples):
    """They are heavy-tailed. Also returns the gradient by all outputs, which the picks estimate."""
    (total, columns), rays = samples.outputs.shape, len(samples.starts) - 1
    d_alphas, weights, d_features = (
        noise(total, seed=13) ** 3,
        uniform(total, seed=14) ** 3,
        noise(rays, columns, seed=15),
    )
    whole = torch.cat(
        [(d_alphas * samples.slopes)[:, None], d_features[owners_of(samples.starts), 1:] * weights[:, None]], 1
    )
    if columns == 1:
        return SampleGradients(d_alphas, weights, weights[:0], weights[:0]), whole
    return SampleGradients(d_alphas, weights, d_features, whole[:, 1:].norm(dim=1)), whole


def compare_picks(device, rays, longest, columns, count):
    field, samples, all_rays = random_field(columns, 1.5), random_samples(rays, longest, columns), random_rays(rays)
    grads, whole = random_gradients(samples)

    def pick(grads):
        given = (
            all_rays.to(device),
            moved(samples, device),
            moved(grads, device),
            count,
            torch.tensor([0.37]).to(device),
        )
        return moved(ops.pick_samples(field, *given, 0.5), "cpu")

    picked = pick(grads)
    used, (chosen, chances) = picked.d_outputs.any(1), reference.picks(whole.double().norm(dim=1), count, 0.37)
    owners, where = (
        owners_of(samples.starts)[chosen],
        (samples.middles[chosen].double(), samples.widths[chosen].double(), 1.5),
    )
    assert len(used) <= count and torch.equal(picked.rays[used], owners)
    points, footprints, _ = reference.in_cube(all_rays.double()[:, owners], *where)
    assert_close(picked.distances[used], reference.intervals(*where)[0])
    assert_close(picked.points[:, used], points)
    assert_close(picked.footprints[used], footprints)
    assert_close(picked.d_outputs[used], 0.5 * whole[chosen] / chances[:, None])
    for value in (0, torch.nan):
        assert not pick(
            grads._replace(d_alphas=grads.d_alphas * value, feature_norms=grads.feature_norms * value)
        ).d_outputs.any()


def compare_empty_space(device):
    """Rays that meet nothing are ordinary input."""
    field, rays = moved(random_field(16, 0.0), device), random_rays(5).to(device)
    marching = Marching(clearance_grid(torch.zeros(8, 8, 8, dtype=torch.bool, device=device)), 0.1, 0.1, 0.0)
    samples, evaluated = ops.march_field(field, rays, rays[6], marching)
    shading = ops.shade(samples, rays, ops.ColorNetwork(noise(512).to(device), (32, 16), False))
    grads = SampleGradients(samples.alphas, samples.alphas, shading.inputs[:, :16].contiguous(), samples.alphas)
    picked, d_table = ops.pick_samples(field, rays, samples, grads, 7, rays[6, :1]), torch.zeros_like(field.table)
    ops.backpropagate(field, picked, d_table, torch.zeros_like(field.weights))
    assert shading.logits.isfinite().all() and not (evaluated or shading.alphas.any() or d_table.any())
