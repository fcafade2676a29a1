"""This module states what a back end provides, and picks the one that serves a tensor."""

from functools import cache
from typing import Protocol

from torch import Tensor

from nvs.kernels.field_layout import FieldSamples, HashField, Marching, PickedSamples, SampleGradients
from nvs.kernels.splat_layout import AdamUpdate, BinLimits, Intrinsics, NormalConsistency, Projected, Rgb, Tiles

Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


class Backend(Protocol):
    """These are the entry points of `cpu.backend` and `gpu.backend`. The functions in `ops` give their shapes."""

    def project(self, table: Tensor, pose: Tensor, lens: Intrinsics, motion: Tensor | None, terms: int) -> Triple: ...
    def project_backward(
        self,
        table: Tensor,
        pose: Tensor,
        lens: Intrinsics,
        motion: Tensor | None,
        terms: int,
        right_sides: Tensor,
        d_records: Tensor,
        update: AdamUpdate | None,
        wants_pose: bool,
    ) -> tuple[Tensor | None, Tensor | None, Tensor | None]: ...
    def select_splats(self, table: Tensor, picks: Tensor) -> Tensor: ...
    def bin_splats(self, projected: Projected, limits: BinLimits | None) -> Tiles: ...
    def rasterize(
        self, projected: Projected, tiles: Tiles, background: Rgb, channels: int
    ) -> tuple[Tensor, tuple[Tensor, ...]]: ...
    def rasterize_backward(
        self,
        projected: Projected,
        tiles: Tiles,
        trace: tuple[Tensor, ...],
        image: Tensor,
        d_image: Tensor,
        stats: Tensor | None,
    ) -> Tensor: ...
    def expose(
        self, image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb
    ) -> Tensor: ...
    def expose_backward(
        self, image: Tensor, coeffs: Tensor, radii: Tensor, gain_map: Tensor | None, background: Rgb, d_result: Tensor
    ) -> Pair: ...
    def photometric_loss(
        self, image: Tensor, photo: Tensor, mask: Tensor | None, background: Rgb, ssim_weight: float
    ) -> Pair: ...
    def normal_consistency_loss(self, image: Tensor, lens: Intrinsics, config: NormalConsistency) -> Pair: ...

    def hash_encode(self, table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor) -> Tensor: ...
    def add_table_gradient(
        self, d_table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, d_features: Tensor
    ) -> None: ...
    def point_gradient(
        self, table: Tensor, levels: Tensor, points: Tensor, footprints: Tensor, d_features: Tensor
    ) -> Tensor: ...
    def mlp(self, inputs: Tensor, weights: Tensor, widths: tuple[int, ...], outputs: int, mixed: bool) -> Tensor: ...
    def mlp_backward(
        self,
        inputs: Tensor,
        weights: Tensor,
        widths: tuple[int, ...],
        d_outputs: Tensor,
        mixed: bool,
        d_weights: Tensor,
    ) -> Tensor: ...
    def march(self, clearance: Tensor, origins: Tensor, strides: Tensor, steps: Tensor, limit: int) -> Triple: ...
    def ray_weights(self, alphas: Tensor, starts: Tensor) -> Pair: ...
    def ray_weights_backward(
        self, alphas: Tensor, transmittances: Tensor, starts: Tensor, d_weights: Tensor
    ) -> Tensor: ...
    def ray_sums(self, weights: Tensor, values: Tensor, starts: Tensor) -> Tensor: ...
    def ray_sums_backward(self, weights: Tensor, values: Tensor, starts: Tensor, d_sums: Tensor) -> Pair: ...
    def distortion_grads(self, weights: Tensor, middles: Tensor, widths: Tensor, starts: Tensor) -> Tensor: ...
    def resample(self, edges: Tensor, weights: Tensor, count: int, jitter: Tensor, padding: Tensor) -> Tensor: ...
    def interlevel(self, edges: Tensor, weights: Tensor, edges_hat: Tensor, weights_hat: Tensor) -> Pair: ...
    def sparse_adam_step(
        self, values: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, lr: float, decay: float
    ) -> None: ...
    def sparse_rmsprop_step(self, table: Tensor, grad: Tensor, exp_avg_sq: Tensor, lr: float, decay: float) -> None: ...

    def cast_rays(self, pixels: Tensor, poses: Tensor, box: Tensor, schedule: Tensor) -> Pair: ...
    def evaluate_bins(self, field: HashField, rays: Tensor, edges: Tensor) -> FieldSamples: ...
    def march_field(
        self, field: HashField, rays: Tensor, jitter: Tensor, marching: Marching
    ) -> tuple[FieldSamples, int]: ...
    def composite_features(self, samples: FieldSamples, weights: Tensor, rays: Tensor) -> Pair: ...
    def color_loss(
        self,
        logits: Tensor,
        alphas: Tensor,
        pixels: Tensor,
        noise: Tensor,
        exposures: Tensor,
        schedule: Tensor,
        eps: float,
    ) -> Triple: ...
    def composite_features_backward(
        self,
        samples: FieldSamples,
        weights: Tensor,
        shaded: tuple[Tensor, Tensor, Tensor, Tensor],
        pixels: Tensor,
        schedule: Tensor,
        settings: tuple[float, float, float],
        d_distortions: Tensor,
        stats: Tensor,
    ) -> Triple: ...
    def pick_samples(
        self,
        rays: Tensor,
        samples: FieldSamples,
        grads: SampleGradients,
        half_way: float,
        count: int,
        offset: Tensor,
        scale: float,
    ) -> PickedSamples: ...

    def patch_ncc(
        self, images: Tensor, indices: Tensor, sources: Tensor, pixels: Tensor, planes: Tensor, spacing: float
    ) -> Tensor: ...
    def integrate_tsdf(
        self,
        totals: Tensor,
        corners: Tensor,
        chosen: Tensor,
        projection: Tensor,
        depth: Tensor,
        confidence: Tensor,
        cosines: Tensor,
        truncation: float,
        growth: float,
    ) -> None: ...


def backend_name(tensor: Tensor) -> str:
    return "cpu" if tensor.device.type == "cpu" else "gpu"


def backend_for(tensor: Tensor) -> Backend:
    return _load(backend_name(tensor))


@cache
def _load(name: str) -> Backend:
    """A back end is imported on first use, so that the CPU needs no Triton."""
    if name == "cpu":
        from nvs.kernels.cpu import backend as cpu

        return cpu
    from nvs.kernels.gpu import backend as gpu

    return gpu
