"""This trainer of `field` takes both passes of a step in fused kernels, without autograd.

Every sample goes through the forward pass, but only an importance sample of them goes back through the density field.
"""

from functools import partial
from math import ceil
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from nvs.distributed import Communicator
from nvs.kernels import field_layout as layout
from nvs.kernels.device_values import upload
from nvs.kernels.field_layout import PickedSamples
from nvs.kernels.graphs import StepGraphs
from nvs.kernels.ops import field_step as ops
from nvs.kernels.selftest.field_step import run_fused_step_kernels
from nvs.models.fields.constants import constant
from nvs.models.fields.density import DensityField
from nvs.models.fields.encodings.hash_grid import HashEncoding
from nvs.models.fields.fused_model import FusedModel, FusedSampling
from nvs.models.fields.networks import FusedMlp
from nvs.models.fields.pixel_pool import PixelPool
from nvs.models.fields.samplers.proposal import ProposalSampler
from nvs.models.fields.space_warps import default_warp
from nvs.models.fields.trainer import FieldTrainer
from nvs.models.method import Batch, Step, StepLoss, TrainingSet
from nvs.models.optimizer import grad_of
from nvs.models.rays import generate_rays

if TYPE_CHECKING:
    from nvs.models.fields.methods.field import Field

_PROPOSAL_DRAWS = 0.3  # of the field's: the proposal is smooth, so a noisier gradient is enough
_LOSSES = 4  # A step's results begin with its proposal, colour, distortion and depth losses.


class FusedTrainer(FieldTrainer):
    """A model that is not fused is trained as any other field is."""

    config: "Field"
    model: FusedModel

    def __init__(self, config: "Field", data: TrainingSet, model: FusedModel, pool: PixelPool) -> None:
        super().__init__(config, data, model, pool)
        self.graphs, self._is_fused = StepGraphs(data.device), model.is_fused
        if self._is_fused:
            run_fused_step_kernels(data.device)  # so that they are compiled outside the budget
        self._no_exposures = self._poses.new_zeros(3 * len(self._poses) + 2)

    def loss(self, step: Step) -> StepLoss:
        """The gradients of all terms but the surface losses have been added when this returns.

        So a loss that is not finite cannot cancel the whole step. Only the gradients that it spoils are dropped.
        """
        if not self._is_fused:
            return super().loss(step)
        sampler, device, depth_weight = self.model.sampler, self.data.device, self._depth_weight(step)
        pixels = self.pool.rows(step.number - self._first_step)
        noise = torch.rand(4 * len(pixels) + 2, generator=self._generator(step), device=device)
        values = self.config.blur(step), self._background_randomness(step), depth_weight, self.model.padding
        inputs = pixels, noise, upload(values, device)
        poses = self._poses if step.poses is None else step.poses
        exposures = self._no_exposures if step.exposure is None else step.exposure.tensor
        trained_round = sampler.trained_round if isinstance(sampler, ProposalSampler) else None
        both_passes = partial(self._both_passes, poses, exposures, trained_round)
        if isinstance(sampler, ProposalSampler) and not poses.requires_grad:  # These steps have fixed shapes.
            grads = [grad_of(each) for each in (*self.model.parameters(), exposures) if each.requires_grad]
            key = trained_round, poses.data_ptr(), exposures.data_ptr()
            results = self.graphs.run(key, lambda *given: both_passes(*given)[0], inputs, grads)
            cost, self.num_samples = sampler.cost(len(pixels)), len(pixels) * sampler.config.num_samples
        else:
            results, sampling = both_passes(*inputs)
            cost, self.num_samples = sampling.cost, len(sampling.samples.alphas)
        self._cost += cost

        proposal_loss, sums, errors = results.split([1, layout.RAY_STATS, len(pixels)])
        terms = {"color": sums[layout.COLOR_LOSS], "distortion": sums[layout.DISTORTION_LOSS]}
        terms |= {} if trained_round is None else {"proposal": proposal_loss[0]}
        terms |= {"depth": sums[layout.DEPTH_LOSS]} if depth_weight else {}
        surface = self._surface_losses(step)
        total = sum(surface.values(), results[:_LOSSES].sum())
        terms |= {name: term.detach() for name, term in surface.items()}
        squared_error = sums[layout.SQUARED_ERROR] / sums[layout.COUNTED]
        return StepLoss(total, squared_error, (pixels[:, layout.VIEW].long(), errors), terms)

    def _both_passes(
        self,
        poses: Tensor,
        exposures: Tensor,
        trained_round: int | None,
        pixels: Tensor,
        noise: Tensor,
        schedule: Tensor,
    ) -> tuple[Tensor, FusedSampling]:
        """Add all gradients. The results are the proposal loss, the summed statistics and each ray's squared error."""
        model, box, network = self.model, self.model.box, self.model.color_network
        backgrounds, jitter, offset, proposal_offset = noise.split([3 * len(pixels), len(pixels), 1, 1])
        rays, views = ops.cast_rays(pixels, poses, constant((box.x, box.y, box.z, box.radius), noise), schedule)
        sampling = model.sample(rays, jitter, schedule[layout.PADDING :], training=True)
        samples, shading = sampling.samples, ops.shade(sampling.samples, rays, network)
        settings = self.config.charbonnier_eps, model.sampler.distortion_weight, box.radius
        truth = ops.Supervision(pixels, backgrounds, exposures.detach(), schedule, *settings)
        stats, grads = ops.shading_losses(
            samples, model.half_way, shading, network, truth, grad_of(model.color_head.weights)
        )

        field, draws = model.hash_field(model.density), self.config.backward_share * sampling.cost
        picked = ops.pick_samples(field, rays, samples, grads, ceil(draws), offset)
        if (d_points := ops.backpropagate(field, picked, *_grads(model.density), poses.requires_grad)) is not None:
            self._add_pose_gradient(poses, pixels, views, picked, d_points)
        sums, proposal_loss = stats.sum(1), constant((0.0,), stats)
        if exposures.requires_grad:
            grad_of(exposures)[:-2].view(3, -1).index_add_(1, views, stats[layout.D_LOG_GAINS :])
            grad_of(exposures)[-2:].add_(sums[layout.D_VIGNETTING : layout.D_LOG_GAINS])

        if trained_round is not None and sampling.edges is not None:
            proposal, chosen = cast(ProposalSampler, model.sampler).proposal, sampling.rounds[trained_round]
            losses, grads = ops.proposal_losses(sampling.edges, shading.weights, *chosen)
            field, draws = model.hash_field(proposal), _PROPOSAL_DRAWS * draws
            picked = ops.pick_samples(field, rays, chosen.samples, grads, ceil(draws), proposal_offset, 1 / len(losses))
            ops.backpropagate(field, picked, *_grads(proposal))
            proposal_loss = losses.mean(0, keepdim=True)
        return torch.cat([proposal_loss, sums, stats[layout.SQUARED_ERROR]]), sampling

    def _add_pose_gradient(
        self, poses: Tensor, pixels: Tensor, views: Tensor, picked: PickedSamples, d_points: Tensor
    ) -> None:
        """Autograd takes the gradient from the picked points back to the poses."""
        own = poses.index_select(0, views).permute(1, 2, 0).contiguous()
        rays = generate_rays(own, pixels.T[layout.COORDS : layout.COORDS + 2], pixels[:, layout.PIXEL_ANGLE])
        origins, directions = (
            each.index_select(1, picked.rays) for each in (self.model.box.normalize(rays.origins), rays.directions)
        )
        points, _ = default_warp(self.model.box)(torch.addcmul(origins, directions, picked.distances))
        (points * d_points).sum().backward()

    def apply_gradients(self, batch: Batch) -> None:
        super().apply_gradients(batch)
        # This does not ask whether graphs work, because ranks can differ in that.
        on_gpu, has_proposals = self.data.device.type == "cuda", isinstance(self.model.sampler, ProposalSampler)
        if self._is_fused and on_gpu and has_proposals and self.config.num_rays is None:
            spare_bits = self.num_rays.bit_length() - 2  # Each number of rays needs its own graphs, so few are used.
            self.num_rays = self.num_rays >> spare_bits << spare_bits

    @property
    def _accumulates(self) -> bool:
        return super()._accumulates and not self._is_fused

    def recover_from_oom(self, comm: Communicator) -> str:
        """The graphs go first, since they keep a step's memory for themselves."""
        if comm.sum_scalars(self.graphs.disable())[0]:
            self.optimizer.zero_grad()
            return "Going on without CUDA graphs."
        return super().recover_from_oom(comm)


def _grads(density: DensityField) -> tuple[Tensor, Tensor]:
    return grad_of(cast(HashEncoding, density.encoding).table), grad_of(cast(FusedMlp, density.head).weights)
