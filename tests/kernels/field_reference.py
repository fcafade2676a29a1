"""These are slow references for the field kernels, in plain float64 PyTorch."""

from itertools import pairwise, product

import torch


def grid_features(table, levels, points, footprints):
    features = []
    for resolution, first, y_stride, z_stride, scramble, mask in levels.tolist():
        # A point on a face of the cube has a gradient, which clamp does not give in every version of torch.
        place = torch.where((points >= 0) & (points <= 1), points, points.detach().clamp(0, 1)) * resolution
        cell = place.detach().floor().clamp(max=resolution - 1)
        (x, y, z), within, total = cell.long(), place - cell, 0
        for corner in product((0, 1), repeat=3):
            row = ((y + corner[1]) * y_stride + (z + corner[2]) * z_stride) % 2**32
            entry = first + (((row ^ (row // 2**15 & scramble)) + x) & mask) + corner[0]
            weight = torch.stack([part if high else 1 - part for part, high in zip(within, corner, strict=True)])
            total = total + table[entry] * weight.prod(0)[:, None]
        features.append(total / (1 + (footprints[:, None] * resolution / 2) ** 2))
    return torch.cat(features, 1)


def mlp(inputs, weights, widths):
    start = 0
    for layer, (fan_in, fan_out) in enumerate(pairwise(widths)):
        inputs = (inputs.relu() if layer else inputs) @ weights[start : start + fan_in * fan_out].view(fan_in, fan_out)
        start += fan_in * fan_out
    return inputs


def march(occupied, origins, strides, steps):
    """bool [rays, most steps]: whether each point is in an occupied cell."""
    numbers = torch.arange(int(steps.max()))
    cells = (origins[..., None] + strides[..., None] * numbers).floor().long()
    inside = ((cells >= 0) & (cells < len(occupied))).all(0) & (numbers < steps[:, None])
    x, y, z = cells.clamp(0, len(occupied) - 1)
    return inside & occupied[z, y, x]


def _rays(starts, *values):
    return zip(*(each.split(starts.diff().tolist()) for each in values), strict=True)


def ray_weights(alphas, starts):
    return torch.stack([ray[k] * (1 - ray[:k]).prod() for (ray,) in _rays(starts, alphas) for k in range(len(ray))])


def ray_sums(weights, values, starts):
    return torch.stack([torch.cat([w @ v, w.sum()[None]]) for w, v in _rays(starts, weights, values)])


def distortion_loss(weights, middles, widths, starts):
    rays = _rays(starts, weights, middles, widths)
    return sum(w @ (m[:, None] - m).abs() @ w + (w * w * width).sum() / 3 for w, m, width in rays)


def cumulative_share(edges, weights, places):
    """The share of a histogram's weight that lies below each of `places` [rays, K]."""
    covered = ((places[..., None] - edges[:, None, :-1]) / edges.diff()[:, None]).clamp(0, 1)
    return (covered * weights[:, None]).sum(-1) / weights.sum(-1, keepdim=True)


def interlevel_loss(edges, weights, proposal_edges, proposal_weights):
    overlap = (proposal_edges[:, None, 1:] > edges[:, :-1, None]) & (proposal_edges[:, None, :-1] < edges[:, 1:, None])
    bounds = (overlap * proposal_weights[:, None]).sum(-1)
    return ((weights - bounds).relu() ** 2 / (weights + 1e-7)).sum()
