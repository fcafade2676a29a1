"""These are slow references for the kernels of a field's fused step, in plain float64 PyTorch."""

import torch

from nvs.geometry.sh import sh_basis
from nvs.kernels import field_layout as layout
from tests.kernels import field_reference as reference


def rays_of(pixels, poses, box, blur):
    own = poses[pixels[:, layout.VIEW].long()]
    in_camera = torch.cat([pixels[:, layout.COORDS : layout.COORDS + 2], -torch.ones_like(pixels[:, :1])], 1)
    directions = (own[:, :3, :3] @ (in_camera / in_camera.norm(dim=1, keepdim=True))[..., None])[..., 0]
    return torch.cat([(own[:, :3, 3] - box[:3]) / box[3], directions, pixels[:, layout.PIXEL_ANGLE, None] * blur], 1).T


def intervals(middles, widths, half_way):
    """The distances of the midpoints, and the lengths."""
    near, far = (half_way * s / (1 - s) if half_way else s for s in (middles - widths / 2, middles + widths / 2))
    return (near + far) / 2, far - near


def in_cube(rays, middles, widths, half_way):
    """The points, footprints and lengths of samples, each of which has its own column of `rays`."""
    distances, lengths = intervals(middles, widths, half_way)
    points = rays[:3] + rays[3:6] * distances
    norms = points.abs().amax(0)
    scale = torch.where(norms > 1, (2 - 1 / norms) / norms, 1) / 4 if half_way else 0.5
    return points * scale + 0.5, rays[6] * distances * scale, lengths * scale


def evaluate(field, rays, middles, widths):
    """The alphas, their derivatives by the first output, and the outputs."""
    points, footprints, lengths = in_cube(rays, middles, widths, field.half_way)
    encoded = reference.grid_features(field.table.double(), field.levels, points, footprints)
    outputs = reference.mlp(encoded, field.weights.double(), field.widths)[:, : field.outputs]
    logs = (outputs[:, 0] + field.shift).requires_grad_()
    alphas = 1 - (-logs.exp() * lengths).exp()
    return alphas.detach(), torch.autograd.grad(alphas.sum(), logs)[0], outputs


def marched(occupied, rays, jitter, near, step):
    """The ray and the distance of every step in an occupied cell."""
    walls = torch.stack([(wall - rays[:3]) / rays[3:6] for wall in (-1, 1)])
    first = walls.amin(0).amax(0).clamp(min=near) + jitter * step
    side, steps = len(occupied), torch.full_like(first, 4 / step)
    hits = reference.march(occupied, (rays[:3] + rays[3:6] * first + 1) * side / 2, rays[3:6] * step * side / 2, steps)
    owners, numbers = hits.nonzero().T
    return owners, first[owners] + numbers * step


def ray_losses(samples, half_way, rays, network, widths, truth):
    """Each ray's colour, distortion and depth losses [3, R], over the number of rays; and its squared error [R]."""
    pixels, starts, schedule = truth.pixels.T, samples.starts, truth.schedule
    weights = reference.ray_weights(samples.alphas, starts)
    sums = reference.ray_sums(weights, samples.outputs[:, 1:], starts)
    alpha, mask = sums[:, -1], pixels[layout.MASK]
    features = torch.cat([alpha[:, None], sums[:, :-1]], 1) / (alpha[:, None] + 1e-4)
    color = reference.mlp(torch.cat([features, torch.stack(sh_basis(rays[3:6]), 1)], 1), network, widths)[
        :, :3
    ].T.sigmoid()
    radii, (k1, k2) = pixels[layout.SQUARED_RADIUS], truth.exposures[-2:]
    exposed = (
        color
        * alpha
        * (truth.exposures[:-2].view(3, -1)[:, pixels[layout.VIEW].long()] + k1 * radii + k2 * radii**2).exp()
    )
    background = torch.lerp(torch.full_like(truth.noise, 0.5), truth.noise, schedule[layout.RANDOMNESS])
    rendered = exposed - (exposed - 1).relu().detach() + (1 - alpha) * background
    squared = (rendered - pixels[layout.COLOR : layout.COLOR + 3] - (1 - pixels[layout.ALPHA]) * background) ** 2 * mask
    eps = truth.charbonnier_eps
    color_loss = 2 * eps * ((squared + eps**2).sqrt() - eps).mean(0)

    distortion, depth = [], []
    for ray, target in enumerate(pixels[layout.SPARSE_DEPTH] / truth.radius):
        own = [each[starts[ray] : starts[ray + 1]] for each in (weights, samples.middles, samples.widths)]
        distortion.append(reference.distortion_loss(*own, torch.tensor([0, len(own[0])])))
        distances, lengths = intervals(*own[1:], half_way)
        likelihood = own[0] @ (-(((distances - target) / (0.05 * target + lengths)) ** 2)).exp()
        depth.append(-((likelihood + 0.05) / 1.05).log() * (target > 0))
    weighted = (
        torch.stack(distortion) * truth.distortion_weight,
        torch.stack(depth) * mask * schedule[layout.DEPTH_WEIGHT],
    )
    return torch.stack([color_loss, *weighted]) / len(alpha), squared.mean(0)


def picks(importances, count, offset):
    """The samples that any of `count` even marks along the running sum falls on, and their chances of that."""
    spacing = importances.sum() / count
    chosen = torch.searchsorted(importances.cumsum(0), (torch.arange(count) + 1 - offset) * spacing).unique()
    return chosen, (importances[chosen] / spacing).clamp(max=1)
