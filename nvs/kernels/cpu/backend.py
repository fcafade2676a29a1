"""This module gathers the CPU's entry points, which together implement `nvs.kernels.backends.Backend`."""

# ruff: noqa: F401
from nvs.kernels.cpu.adam import sparse_adam_step
from nvs.kernels.cpu.binning import bin_splats
from nvs.kernels.cpu.compositing import distortion_grads, ray_sums, ray_sums_backward, ray_weights, ray_weights_backward
from nvs.kernels.cpu.deferred_shading import color_loss, composite_features, composite_features_backward
from nvs.kernels.cpu.exposure import expose, expose_backward
from nvs.kernels.cpu.gradient_sampling import pick_samples
from nvs.kernels.cpu.hash_field import evaluate_bins, march_field
from nvs.kernels.cpu.hash_grid import add_table_gradient, hash_encode, point_gradient
from nvs.kernels.cpu.l1_ssim import photometric_loss
from nvs.kernels.cpu.marching import march
from nvs.kernels.cpu.mlp import mlp, mlp_backward
from nvs.kernels.cpu.normal_consistency import normal_consistency_loss
from nvs.kernels.cpu.patch_ncc import patch_ncc
from nvs.kernels.cpu.projection import project, project_backward
from nvs.kernels.cpu.proposal import interlevel, resample
from nvs.kernels.cpu.rasterize import rasterize
from nvs.kernels.cpu.rasterize_backward import rasterize_backward
from nvs.kernels.cpu.rays import cast_rays
from nvs.kernels.cpu.rmsprop import sparse_rmsprop_step
from nvs.kernels.cpu.selection import select_splats
from nvs.kernels.cpu.tsdf import integrate_tsdf
