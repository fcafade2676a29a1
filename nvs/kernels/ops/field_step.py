"""These are the stages of a hash field's training step, each fused into few kernels and differentiated by hand.

Nothing here records a graph for autograd. `field_layout` gives the layouts of pixels, rays, schedules and statistics.
"""

from dataclasses import dataclass

from torch import Tensor

from nvs.kernels import field_layout as layout
from nvs.kernels.backends import backend_for
from nvs.kernels.field_layout import FieldSamples, HashField, Marching, PickedSamples, SampleGradients


def cast_rays(pixels: Tensor, poses: Tensor, box: Tensor, schedule: Tensor) -> tuple[Tensor, Tensor]:
    """Return the pixels' rays and their int64 views [R], for `poses` [views, 4, 4] and a `box` (x, y, z, radius)."""
    if pixels.shape[1:] != (layout.PIXEL,) or poses.shape[1:] != (4, 4):
        raise ValueError(f"the pixels must be [R, {layout.PIXEL}], and the poses [views, 4, 4]")
    return backend_for(pixels).cast_rays(pixels, poses.detach().contiguous(), box, schedule)


def evaluate_bins(field: HashField, rays: Tensor, edges: Tensor) -> FieldSamples:
    """Evaluate the field in the intervals between each ray's rising `edges` [R, S + 1]."""
    _check(field, rays, len(edges))
    return backend_for(rays).evaluate_bins(field, rays, edges.contiguous())


def march_field(field: HashField, rays: Tensor, jitter: Tensor, marching: Marching) -> tuple[FieldSamples, int]:
    """Evaluate a bounded field at even steps through occupied cells, shifted by `jitter` [R] of a step.

    Samples of too little weight are left out on the CPU, and made transparent on a GPU. Also returns how many samples
    were evaluated. A GPU's host waits once, to learn that.
    """
    _check(field, rays, len(jitter))
    if field.half_way or field.outputs != layout.SHADING_FEATURES:
        raise ValueError("marching takes a bounded field that has features to shade")
    return backend_for(rays).march_field(field, rays, jitter, marching)


def _check(field: HashField, rays: Tensor, count: int) -> None:
    if rays.shape != (layout.RAY, count):
        raise ValueError(f"the rays must be [{layout.RAY}, R]")
    if field.widths[-1] != layout.SHADING_FEATURES or field.outputs not in (1, layout.SHADING_FEATURES):
        raise ValueError(f"the network's last layer must be {layout.SHADING_FEATURES} wide, and give one output or all")


@dataclass(frozen=True)
class Shading:
    """Deferred shading composites the features, and runs the colour network once a ray (Hedman et al. 2021)."""

    weights: Tensor  # [N]
    transmittances: Tensor  # [N]
    inputs: Tensor  # [R, 2 x SHADING_FEATURES] of the colour network
    alphas: Tensor  # [R]
    logits: Tensor  # [R, 3] of the colour, which is not yet multiplied by alpha


@dataclass(frozen=True)
class ColorNetwork:
    weights: Tensor
    widths: tuple[int, ...]
    mixed: bool


@dataclass(frozen=True)
class Supervision:
    pixels: Tensor
    noise: Tensor  # [3, R] from 0 to 1, for the backgrounds
    exposures: Tensor  # the photos' log gains [3, views], and then the two coefficients of vignetting
    schedule: Tensor
    charbonnier_eps: float
    distortion_weight: float
    radius: float  # of the scene box, in the units of the pixels' sparse depth


def shade(samples: FieldSamples, rays: Tensor, network: ColorNetwork) -> Shading:
    backend = backend_for(rays)
    weights, transmittances = backend.ray_weights(samples.alphas, samples.starts)
    inputs, alphas = backend.composite_features(samples, weights, rays)
    logits = backend.mlp(inputs, network.weights, network.widths, 3, network.mixed)
    return Shading(weights, transmittances, inputs, alphas, logits)


def shading_losses(
    samples: FieldSamples,
    half_way: float,
    shading: Shading,
    network: ColorNetwork,
    truth: Supervision,
    d_network: Tensor,
) -> tuple[Tensor, SampleGradients]:
    """Return the rays' statistics, and the gradients of their summed colour, distortion and depth losses.

    The gradient by the colour network's weights is added to `d_network`.
    """
    backend, starts, weights = backend_for(shading.alphas), samples.starts, shading.weights
    pixels, schedule = truth.pixels, truth.schedule
    d_logits, d_ray_alphas, stats = backend.color_loss(
        shading.logits, shading.alphas, pixels, truth.noise, truth.exposures, schedule, float(truth.charbonnier_eps)
    )
    d_inputs = backend.mlp_backward(shading.inputs, network.weights, network.widths, d_logits, network.mixed, d_network)
    d_distortions = backend.distortion_grads(weights, samples.middles, samples.widths, starts)
    shaded = shading.inputs, shading.alphas, d_inputs, d_ray_alphas
    settings = float(half_way), float(truth.radius), float(truth.distortion_weight)
    d_weights, d_features, norms = backend.composite_features_backward(
        samples, weights, shaded, pixels, schedule, settings, d_distortions, stats
    )
    d_alphas = backend.ray_weights_backward(samples.alphas, shading.transmittances, starts, d_weights)
    return stats, SampleGradients(d_alphas, weights, d_features, norms)


def proposal_losses(
    edges: Tensor, weights: Tensor, proposal_edges: Tensor, proposal: FieldSamples, blended: tuple[Tensor, Tensor]
) -> tuple[Tensor, SampleGradients]:
    """Return each ray's interlevel loss [R], and the gradient of their sum by a proposal's samples.

    `weights` [N] lie between `edges`. `blended` are the proposal's weights and transmittances.
    """
    backend, rays = backend_for(edges), len(edges)
    losses, d_weights = backend.interlevel(edges, weights.view(rays, -1), proposal_edges, blended[0].view(rays, -1))
    d_alphas = backend.ray_weights_backward(proposal.alphas, blended[1], proposal.starts, d_weights.view(-1))
    return losses, SampleGradients(d_alphas, blended[0], d_alphas[:0], d_alphas[:0])


def pick_samples(
    field: HashField,
    rays: Tensor,
    samples: FieldSamples,
    grads: SampleGradients,
    count: int,
    offset: Tensor,
    scale: float = 1.0,
) -> PickedSamples:
    """Estimate `scale` times the gradients, without bias, from at most `count` samples.

    This is importance sampling by the gradient's norm (Katharopoulos and Fleuret 2018), and is systematic: one random
    `offset` [1], from 0 to 1, places `count` even marks along the norms' running sum. A sample with several marks is
    picked once. A GPU always returns `count` samples, and those that are spare have no gradient.
    """
    return backend_for(rays).pick_samples(rays, samples, grads, float(field.half_way), count, offset, float(scale))


def backpropagate(
    field: HashField, picked: PickedSamples, d_table: Tensor, d_weights: Tensor, wants_points: bool = False
) -> Tensor | None:
    """Add the gradients by the field's table and weights, and return that by the points [3, K] if it is wanted."""
    backend, where = backend_for(d_table), (field.levels, picked.points, picked.footprints)
    encoded = backend.hash_encode(field.table, *where)
    d_encoded = backend.mlp_backward(encoded, field.weights, field.widths, picked.d_outputs, field.mixed, d_weights)
    backend.add_table_gradient(d_table, *where, d_encoded)
    return backend.point_gradient(field.table, *where, d_encoded) if wants_points else None
