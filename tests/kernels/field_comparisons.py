"""These compare each field kernel with its reference on any device. The GPU check runs them without pytest."""

import torch

from nvs.kernels.field_layout import FEATURES, NO_LIMIT, grid_levels, image_level, weight_count
from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.compositing import distortion_loss, ray_sums, ray_weights
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.kernels.ops.marching import clearance_grid, march
from nvs.kernels.ops.mlp import mlp
from nvs.kernels.ops.proposal import interlevel_loss, resample
from nvs.kernels.ops.rmsprop import sparse_rmsprop_step
from tests.kernels import field_reference as reference
from tests.kernels.comparisons import assert_close, leaf, noise


def uniform(*shape, seed=0):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed))


def compare_both_passes(device, ours, exact, variables, check=assert_close):
    """Two functions of `variables`, and their gradients under the same random loss."""
    our_leaves, true_leaves = [leaf(v, device) for v in variables], [leaf(v.double(), "cpu") for v in variables]
    result, truth = ours(*our_leaves), exact(*true_leaves)
    check(result, truth)
    slopes = noise(truth.numel(), seed=99).view(truth.shape)
    result.backward(slopes.to(device))
    truth.backward(slopes.double())
    for our_leaf, true_leaf in zip(our_leaves, true_leaves, strict=True):
        check(our_leaf.grad, true_leaf.grad)


def compare_hash_grid(device, seed, count, resolutions=(1, 5, 11, 40)):
    levels, entries = grid_levels(resolutions, 512)
    points, footprints = uniform(3, count, seed=seed) * 1.2 - 0.1, uniform(count, seed=seed + 1) * 0.1
    points[:, 0] = torch.tensor([1.0, 0.0, 1.0])
    compare_both_passes(
        device,
        lambda table, points: hash_encode(table, levels.to(device), points, footprints.to(device)),
        lambda table, points: reference.grid_features(table, levels, points, footprints.double()),
        [noise(entries, FEATURES, seed=seed), points],
    )


def compare_image_level(device):
    """The second of two pictures of 7x5 in one table, up to its last texel, against torch's own sampling."""
    (level, resolution), texels = image_level(7, 5, 35), torch.tensor([[6.0], [4.0]])
    places = torch.cat([uniform(2, 50) * texels, texels], 1)
    points, levels = torch.cat([places, 0 * places[:1]]).to(device) / resolution, torch.tensor([level]).int().to(device)

    def sampled(table):
        picture, grid = table[35:70].T.view(1, FEATURES, 5, 7), (2 * places / texels - 1).T[None, None].double()
        return torch.nn.functional.grid_sample(picture, grid, align_corners=True)[0, :, 0].T

    compare_both_passes(
        device, lambda table: hash_encode(table, levels, points, points[2]), sampled, [noise(78, FEATURES)]
    )


def compare_broken_points(device):
    """NaN and infinity read and write inside the table, and a given gradient is added to."""
    levels, entries = grid_levels((3, 50), 256)
    points = torch.tensor([[float("nan"), float("inf"), 0.3], [-float("inf"), 1e30, 0.6], [0.5, float("nan"), -1e30]])
    table, true_table = (leaf(noise(entries, FEATURES), where) for where in (device, "cpu"))
    gradient, footprints = torch.ones_like(table), torch.zeros(3)
    features = hash_encode(table, levels.to(device), points.to(device), footprints.to(device), gradient)
    truth = reference.grid_features(true_table, levels, points.nan_to_num(0), footprints)
    assert_close(features, truth)
    features.sum().backward()
    truth.sum().backward()
    assert table.grad is None
    assert_close(gradient, true_table.grad + 1)


def compare_mlp(device, count, widths, outputs, mixed):
    def roughly(actual, expected):
        """bfloat16 has three digits, and its rounding switches a few ReLUs, each of which changes a row's gradient.

        Exact float64 sums of factors rounded to bfloat16 are already off by up to 0.0445 in the weights' gradient, on
        the networks with two hidden layers of 64 that the tests and the GPU check use. So 0.04 cannot be met.
        """
        assert (actual.detach().cpu() - expected).abs().sum() < 0.05 * expected.abs().sum()

    compare_both_passes(
        device,
        lambda inputs, weights: mlp(inputs, weights, widths, outputs, mixed=mixed),
        lambda inputs, weights: reference.mlp(inputs, weights, widths)[:, :outputs],
        [noise(count, widths[0], seed=1), noise(weight_count(widths), seed=2) * 0.2],
        roughly if mixed else assert_close,
    )


def compare_marching(device, seed, rays, side=32):
    occupied = uniform(side, side, side, seed=seed) < 0.0002
    occupied[3:9, 20:23, 5:17] = True
    # Multiples of 1/64 are exact in float32, so no point is on one side of a wall here and on the other side there.
    origins = ((uniform(3, rays, seed=seed + 1) * 1.4 - 0.2) * side * 64).round() / 64
    towards = torch.tensor([[11.0], [21.0], [6.0]]) + 3 * noise(3, rays, seed=seed + 2) - origins
    strides = (towards / towards.norm(dim=0) * (0.2 + uniform(rays, seed=seed + 3)) * 64).round() / 64
    steps = (uniform(rays, seed=seed + 4) * 130 - 10).int()
    origins[0, 0], strides[:, 1] = float("nan"), 0
    given = clearance_grid(occupied.to(device)), *(values.to(device) for values in (origins, strides, steps))
    hits = reference.march(occupied, origins.nan_to_num(-1e6).double(), strides.double(), steps)
    assert (hits.sum(1) > 5).any()
    for limit in (NO_LIMIT, 5):
        starts, our_rays, numbers = (values.cpu() for values in march(*given, limit))
        truth = hits & (hits.cumsum(1) <= limit)
        assert torch.equal(torch.stack([our_rays, numbers.long()], 1), truth.nonzero())
        assert starts.tolist() == [0, *truth.sum(1).cumsum(0).tolist()]


def random_starts(rays, longest, seed):
    """Some rays have no samples."""
    counts = (uniform(rays, seed=seed) * 1.2 * longest - 0.2 * longest).clamp(min=0).int()
    counts[-1] = longest
    return torch.cat([counts.new_zeros(1), counts.cumsum(0)]).int()


def compare_compositing(device, seed, rays, longest, channels):
    starts = random_starts(rays, longest, seed)
    count, our_starts = int(starts[-1]), starts.to(device)
    alphas = (uniform(count, seed=seed) ** 4 * 1.2 - 0.01).clamp(0, 1)  # with exact zeros and ones
    compare_both_passes(
        device, lambda a: ray_weights(a, our_starts), lambda a: reference.ray_weights(a, starts), [alphas]
    )
    compare_both_passes(
        device,
        lambda weights, values: ray_sums(weights, values, our_starts),
        lambda weights, values: reference.ray_sums(weights, values, starts),
        [alphas, noise(count, channels, seed=seed)],
    )
    widths = uniform(count, seed=seed + 1) / longest
    middles = torch.cat([ray.cumsum(0) - ray / 2 for ray in widths.split(starts.diff().tolist())])
    compare_both_passes(
        device,
        lambda weights: distortion_loss(weights, middles.to(device), widths.to(device), our_starts),
        lambda weights: reference.distortion_loss(weights, middles.double(), widths.double(), starts),
        [alphas],
    )


def random_histograms(rays, bins, seed):
    weights = uniform(rays, bins, seed=seed) ** 6 * (uniform(rays, bins, seed=seed + 1) > 0.3) * 5 / bins
    weights[0] = 0
    return (uniform(rays, bins + 1, seed=seed + 2) + 0.1).cumsum(1) / bins, weights


def compare_histograms(device, seed, rays, bins, count):
    (edges_hat, bounds), (edges, weights) = (
        random_histograms(rays, bins, seed),
        random_histograms(rays, count, seed + 5),
    )
    jitter = uniform(rays, seed=seed)
    drawn = resample(edges_hat.to(device), bounds.to(device), count, jitter.to(device), 0.02).cpu()
    shares = reference.cumulative_share(edges_hat.double(), bounds.double() + 0.02 / bins, drawn.double())
    assert_close(shares, (torch.arange(count + 1) + jitter[:, None]) / (count + 1))
    assert (drawn.diff() >= 0).all()
    compare_both_passes(
        device,
        lambda bounds: interlevel_loss(edges.to(device), weights.to(device), edges_hat.to(device), bounds),
        lambda bounds: reference.interlevel_loss(edges.double(), weights.double(), edges_hat.double(), bounds),
        [bounds],
    )


def compare_sparse_adam(device, count):
    values, first, second = noise(count, seed=1), noise(count, seed=2), uniform(count, seed=3)
    gradient = noise(count, seed=4) * (uniform(count, seed=5) < 0.3)
    gradient[16:48], gradient[20], gradient[-1] = 0, float("nan"), float("inf")
    ours = [part.clone().to(device) for part in (values, gradient, first, second)]
    sparse_adam_step(*ours, 0.1, 0.5)
    new_first, new_second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
    new_values = values * 0.95 - 0.1 * new_first / new_second.sqrt()
    moves = gradient.isfinite() & (gradient != 0)
    for actual, new, old in ((ours[0], new_values, values), (ours[2], new_first, first), (ours[3], new_second, second)):
        assert_close(actual, torch.where(moves, new, old))
    assert not ours[1].any()


def compare_sparse_rmsprop(device, entries):
    table, moments = noise(entries, FEATURES, seed=1), uniform(entries, seed=2) ** 4
    gradient = noise(entries, FEATURES, seed=3) * (uniform(entries, 1, seed=4) < 0.5)
    gradient[3, 1], gradient[-1, 2] = float("nan"), float("inf")
    ours = [part.clone().to(device) for part in (table, gradient, moments)]
    sparse_rmsprop_step(*ours, 0.1, 0.5)
    size = gradient.double().square().mean(1, keepdim=True).sqrt()
    new_moments, moves = 0.99 * moments[:, None] + 0.01 * size**2, size.isfinite() & (size > 0)
    new_table = table * 0.95 - 0.1 * gradient / size * (size / new_moments.sqrt()).clamp(max=3)
    assert_close(ours[0], torch.where(moves, new_table, table))
    assert_close(ours[2], torch.where(moves[:, 0], new_moments[:, 0], moments))
    assert not ours[1].any()


def compare_no_samples(device):
    """Rays that meet nothing are ordinary input."""
    levels, entries = grid_levels((2, 3, 4, 50), 256)
    table, weights = leaf(noise(entries, FEATURES), device), leaf(noise(256), device)
    empty, rays = torch.zeros(8, 8, 8, dtype=torch.bool, device=device), torch.ones(3, 5, device=device)
    starts, _, numbers = march(clearance_grid(empty), rays, rays, rays[0].int() * 4)
    outputs = mlp(hash_encode(table, levels.to(device), numbers.expand(3, -1), numbers), weights, (16, 16), 4)
    sums = ray_sums(ray_weights(outputs[:, 0], starts), outputs[:, 1:], starts)
    sums.sum().backward()
    assert sums.shape == (5, 4)
    assert not (sums.any() or table.grad.any() or weights.grad.any())
