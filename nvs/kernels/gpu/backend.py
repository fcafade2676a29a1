"""This module gathers the GPU's entry points, which together implement `nvs.kernels.backends.Backend`."""

# ruff: noqa: F401
from nvs.kernels.gpu.adam import sparse_adam_step
from nvs.kernels.gpu.binning import bin_splats
from nvs.kernels.gpu.compositing import distortion_grads, ray_sums, ray_sums_backward, ray_weights, ray_weights_backward
from nvs.kernels.gpu.deferred_shading import color_loss, composite_features, composite_features_backward
from nvs.kernels.gpu.exposure import expose, expose_backward
from nvs.kernels.gpu.gradient_sampling import pick_samples
from nvs.kernels.gpu.hash_field import evaluate_bins, march_field
from nvs.kernels.gpu.hash_grid import add_table_gradient, hash_encode, point_gradient
from nvs.kernels.gpu.l1_ssim import photometric_loss
from nvs.kernels.gpu.marching import march
from nvs.kernels.gpu.mlp import mlp, mlp_backward
from nvs.kernels.gpu.normal_consistency import normal_consistency_loss
from nvs.kernels.gpu.patch_ncc import patch_ncc
from nvs.kernels.gpu.projection import project, project_backward
from nvs.kernels.gpu.proposal import interlevel, resample
from nvs.kernels.gpu.rasterize import rasterize, rasterize_backward
from nvs.kernels.gpu.rays import cast_rays
from nvs.kernels.gpu.rmsprop import sparse_rmsprop_step
from nvs.kernels.gpu.selection import select_splats
from nvs.kernels.gpu.tsdf import integrate_tsdf
