"""The GPU kernels as real cards would get them. `pytest -s` shows their registers and spills."""

import re
from pathlib import Path

import pytest

import nvs.kernels.gpu

ahead_of_time = pytest.importorskip("tests.kernels.gpu.ahead_of_time", reason="Triton has no build for this system")

SPILLS = {"_mlp_backward": 512}  # bytes: it holds all the weights twice over, and their gradient


@pytest.fixture(scope="module")
def variants(compiler_workers):
    return {
        target: compiler_workers.submit(ahead_of_time.variants_of_trials, target) for target in ahead_of_time.TARGETS
    }


@pytest.mark.parametrize("target", ahead_of_time.TARGETS)
def test_every_kernel_compiles_in_float32_and_fits_the_registers(variants, target):
    compiled = variants[target].result()
    for variant in compiled:
        print(f"{target} {variant.name}: {variant.registers} registers, {variant.spilled_bytes} bytes spilled")
    assert max(variant.shared_bytes for variant in compiled) <= ahead_of_time.SHARED_BYTES[target]
    sources = "".join(path.read_text() for path in Path(nvs.kernels.gpu.__file__).parent.glob("*.py"))
    assert {variant.name for variant in compiled} == set(re.findall(r"@kernel\(.*\)\ndef (\w+)", sources))
    assert not [variant for variant in compiled if variant.uses_float64]
    assert not [variant for variant in compiled if variant.spilled_bytes > SPILLS.get(variant.name, 0)]


@pytest.mark.parametrize("target", ahead_of_time.TARGETS)
def test_the_mlp_runs_on_tensor_cores(variants, target):
    types = {variant.matrix_types for variant in variants[target].result() if variant.name.startswith("_mlp")}
    assert types == {frozenset(["bf16"]), frozenset(["f32" if target == "gfx942" else "tf32"])}


@pytest.mark.usefixtures("variants")
def test_nothing_is_left_to_compile_after_the_trials(compiler_workers):
    assert compiler_workers.submit(ahead_of_time.variants_beyond_trials, "sm_90").result() == []


def test_float64_and_spills_are_noticed(compiler_workers):
    (faulty,) = compiler_workers.submit(ahead_of_time.variants_of_a_faulty_kernel, "sm_90").result()
    assert faulty.uses_float64
    assert faulty.spilled_bytes > 0
