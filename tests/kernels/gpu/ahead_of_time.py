"""Compiling the GPU kernels for a card that is not there. This changes Triton, so it needs a process of its own.

Only the driver is replaced. The kernels are launched by the real code, so Triton derives the real variants.
"""

import math
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from nvs.kernels import backends
from nvs.kernels.field_layout import FEATURES, grid_levels, weight_count
from nvs.kernels.gpu.runtime.jit import Kernel, Pointer
from nvs.kernels.ops.adam import sparse_adam_step
from nvs.kernels.ops.compositing import distortion_loss, ray_sums, ray_weights
from nvs.kernels.ops.hash_grid import hash_encode
from nvs.kernels.ops.l1_ssim import photometric_loss
from nvs.kernels.ops.marching import march
from nvs.kernels.ops.mlp import mlp, run_mlp
from nvs.kernels.ops.projection import project_splats
from nvs.kernels.ops.proposal import interlevel_loss, resample
from nvs.kernels.ops.rasterize import bin_splats, rasterize
from nvs.kernels.ops.selection import select_splats
from nvs.kernels.selftest.compare import RandomInputs
from nvs.kernels.selftest.field_step import run_fused_step_kernels
from nvs.kernels.selftest.fields import NETWORKS, run_field_kernels
from nvs.kernels.selftest.meshing import run_meshing_kernels
from nvs.kernels.selftest.splats import run_splat_kernels
from nvs.kernels.splat_layout import BLOCK, ROWS, Intrinsics

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 86, 89, 90, 120)}
TARGETS |= {"gfx942": GPUTarget("hip", "gfx942", 64), "gfx1100": GPUTarget("hip", "gfx1100", 32)}
# A kernel that wants more cannot be launched.
SHARED_BYTES = dict.fromkeys(TARGETS, 99 << 10) | dict.fromkeys(("sm_75", "gfx942", "gfx1100"), 64 << 10)
SHARED_BYTES["sm_90"] = 227 << 10
_CPU = torch.device("cpu")
_FLOAT32_NETWORKS = (((32, 64, 16), False),)


@dataclass(frozen=True)
class Variant:
    name: str
    registers: int
    spilled_bytes: int
    uses_float64: bool
    shared_bytes: int
    matrix_types: frozenset[str]  # of the factors in its instructions for tensor cores
    uses_wgmma: bool = False  # Hopper's own such instructions


def compile_launches(target, work):
    """The compiled kernel of each variant that `work()` launches. None of them runs, so its results mean nothing."""
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target], get_current_device=lambda: target, get_current_stream=lambda _: 0
    )
    compiled, run = {}, JITFunction.run

    def only_compile(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = kernel
        if kernel.name in ("_count_in_view", "_count_samples"):  # the host reads these
            arguments[function.arg_names.index("counts")].fill_(1)

    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(JITFunction, "run", only_compile),
        mock.patch.object(backends, "backend_name", lambda _: "gpu"),
    ):
        work()
    return compiled


def workloads():
    for geometry in (False, True):
        run_splat_kernels(_CPU, geometry=geometry)
    run_meshing_kernels(_CPU)
    run_field_kernels(_CPU, (*NETWORKS, *_FLOAT32_NETWORKS))
    run_fused_step_kernels(_CPU)


def other_work():
    """Every kind of call that training and rendering make, at sizes that Triton would like to treat specially."""
    for blocks, width, height, degree, channels in [(1, 1, 1, 0, 3), (16, 16, 32, 1, 4), (3, 4112, 2064, 2, 3)]:
        table = select_splats(torch.zeros(1, ROWS, BLOCK), torch.zeros(blocks * BLOCK, dtype=torch.int64))
        lens = Intrinsics(np.float64(9), np.float32(9), 1, 0, np.int64(width), height, 1)
        projected = project_splats(table.requires_grad_(), torch.eye(4), lens, degree)
        image = rasterize(projected, bin_splats(projected), (1, 0, np.float32(1)))
        photo = torch.empty(channels, height, width, dtype=torch.uint8)
        mask = torch.empty(height, width, dtype=torch.bool) if degree else None
        photometric_loss(image, photo, mask, (0, 1, 0), 1)[0].backward()


def other_field_work():
    """The same for fields, with inputs that are slices, and so lie anywhere."""

    def anywhere(*shape):
        return torch.ones(math.prod(shape) + 1)[1:].view(shape).requires_grad_()

    for count, size in [(1, 1), (16, 16), (4099, 3)]:
        levels, entries = grid_levels([4] * size, 64)
        table, starts = torch.ones(entries, FEATURES).requires_grad_(), torch.arange(-1, count + 1).int()[1:]
        losses = [hash_encode(table, levels, anywhere(3, count), anywhere(count))]
        for widths, mixed in NETWORKS:
            weights = torch.ones(weight_count(widths)).requires_grad_()
            losses.append(mlp(torch.ones(count, widths[0]), weights, widths, size, mixed=mixed))
        histogram = anywhere(count, size + 1), anywhere(count, size)
        losses += [
            ray_sums(ray_weights(anywhere(count), starts), anywhere(count, size), starts),
            distortion_loss(anywhere(count), anywhere(count), anywhere(count), starts),
            interlevel_loss(*histogram, *histogram),
        ]
        sum(loss.sum() for loss in losses).backward()
        resample(*histogram, size, anywhere(count), 1)
        march(torch.zeros(size, size, size, dtype=torch.uint8), anywhere(3, count), anywhere(3, count), starts[1:])
        sparse_adam_step(*(anywhere(count) for _ in range(4)), 1, np.float32(0))


def variants_of_self_test(target):
    return [describe(kernel) for kernel in compile_launches(target, workloads).values()]


def variants_beyond_self_test(target):
    known = compile_launches(target, workloads)
    others = compile_launches(target, other_work) | compile_launches(target, other_field_work)
    return [kernel.name for key, kernel in others.items() if key not in known]


def variants_of_a_faulty_kernel(target):
    """It works in float64, and holds far more than fits in the registers."""

    def faulty(values: Pointer):
        places = values + tl.arange(0, 8192)
        tl.store(places, tl.load(places) / tl.sum(tl.load(places)))

    launched = compile_launches(
        target, lambda: Kernel(faulty, warps=1)(torch.zeros(1, dtype=torch.float64), programs=1)
    )
    return [describe(compiled) for compiled in launched.values()]


def machine_code_of_48_wide_mlps():
    """The SASS of both passes of nerf-w's colour head for Hopper, with what else is known of them."""
    launched = compile_launches("sm_90", lambda: run_mlp(mlp, RandomInputs(_CPU), 1, (48, 64, 64, 16), True))
    return [(describe(kernel), _disassembled(kernel)) for kernel in launched.values()]


@triton.jit
def _someone_elses_product(matrix):
    places = matrix + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tl.store(places, tl.dot(tl.load(places), tl.load(places)))


def another_program_after_nvs():
    """A kernel that is not nvs's, compiled for Hopper after one that is; and the settings that are left behind."""
    _compile_a_small_kernel()
    launched = compile_launches("sm_90", lambda: _someone_elses_product[1,](torch.zeros(64, 64, dtype=torch.bfloat16)))
    (theirs,) = launched.values()
    return describe(theirs), os.environ.get("DISABLE_MMA_V3"), triton.knobs.cache.manager_class


def _compile_a_small_kernel():
    def clear(values: Pointer):
        tl.store(values, 0.0)

    (kernel,) = compile_launches("sm_90", lambda: Kernel(clear, warps=1)(torch.zeros(1), programs=1)).values()
    return kernel


def compile_through_the_cache(folder, disk_is_full=False):
    """As a new process would. Returns the machine code, and whether it came from the cache."""
    hits, replace = [], os.replace

    def replace_if_there_is_room(source, target):
        if disk_is_full and Path(target).is_relative_to(folder):
            raise OSError("No space left on device")
        replace(source, target)

    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)),
        mock.patch.object(triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)),
        mock.patch.object(os, "replace", replace_if_there_is_room),
    ):
        return _compile_a_small_kernel().asm["cubin"], *hits


def describe(kernel):
    if "amdgcn" in kernel.asm:
        code = kernel.asm["amdgcn"]
        registers, spilled = (_figure(rf"\.{key}:\s+", code) for key in ("vgpr_count", "private_segment_fixed_size"))
        types = frozenset(re.findall(r"v_(?:mfma|wmma)_f32_\d+x\d+x\d+_?(bf16|f32)", code))
        return Variant(kernel.name, registers, spilled, "_f64" in code, kernel.metadata.shared, types)
    densify_stats = _read_binary(kernel, triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage")
    code, registers, spilled = kernel.asm["ptx"], _figure("REG:", densify_stats), _figure("STACK:", densify_stats)
    types = frozenset(re.findall(r"mma\S*\.f32\.(bf16|tf32)", code))
    return Variant(kernel.name, registers, spilled, ".f64" in code, kernel.metadata.shared, types, "wgmma" in code)


def _disassembled(kernel):
    return _read_binary(kernel, triton.knobs.nvidia.nvdisasm.path)


def _read_binary(kernel, *command):
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        return subprocess.run([*command, binary], check=True, capture_output=True, text=True).stdout


def _figure(label, text):
    return int(re.search(label + r"(\d+)", text)[1])
