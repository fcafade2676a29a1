"""The GPU kernels as real cards would get them. `pytest -s` shows their registers and spills."""

import os
import re
from pathlib import Path

import pytest

import nvs.kernels.gpu

ahead_of_time = pytest.importorskip("tests.kernels.gpu.ahead_of_time", reason="Triton has no build for this system")

# These three differ the most. `make gpu-compile` takes all.
TARGETS = list(ahead_of_time.TARGETS) if os.environ.get("ALL_GPU_TARGETS") else ["sm_75", "sm_90", "gfx942"]
# The factors' types on tensor cores, where they are not bf16 and tf32. An empty one stands for plain float32.
MATRIX_TYPES = {"sm_75": [[]], "gfx942": [["bf16"], ["f32"]], "gfx1100": [["bf16"], []]}
# These are bytes. The MLP's backward pass holds all the weights twice over, and their gradient. Products that are not
# on tensor cores hold whole rows of their factors as well.
SPILLS = {target: {"_mlp_backward": 512} for target in ahead_of_time.TARGETS} | {
    "sm_75": {"_mlp": 2048, "_mlp_backward": 6144},
    "sm_120": {"_mlp": 32, "_mlp_backward": 512},
    "gfx1100": {"_mlp": 256, "_mlp_backward": 2048},
}


@pytest.fixture(scope="module")
def variants(compiler_workers):
    return {target: compiler_workers.submit(ahead_of_time.variants_of_self_test, target) for target in TARGETS}


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_in_float32_and_fits_the_registers(variants, target):
    compiled = variants[target].result()
    for variant in compiled:
        print(f"{target} {variant.name}: {variant.registers} registers, {variant.spilled_bytes} bytes spilled")
    assert max(variant.shared_bytes for variant in compiled) <= ahead_of_time.SHARED_BYTES[target]
    sources = "".join(path.read_text() for path in Path(nvs.kernels.gpu.__file__).parent.glob("*.py"))
    assert {variant.name for variant in compiled} == set(re.findall(r"@kernel\(.*\)\ndef (\w+)", sources))
    assert not [variant for variant in compiled if variant.uses_float64]
    assert not [variant for variant in compiled if variant.spilled_bytes > SPILLS[target].get(variant.name, 0)]


@pytest.mark.parametrize("target", TARGETS)
def test_the_mlp_runs_on_tensor_cores(variants, target):
    types = {variant.matrix_types for variant in variants[target].result() if variant.name.startswith("_mlp")}
    assert types == set(map(frozenset, MATRIX_TYPES.get(target, [["bf16"], ["tf32"]])))


@pytest.mark.usefixtures("variants")
def test_nothing_is_left_to_compile_after_the_self_test(compiler_workers):
    assert compiler_workers.submit(ahead_of_time.variants_beyond_self_test, "sm_90").result() == []


def test_float64_and_spills_are_noticed(compiler_workers):
    (faulty,) = compiler_workers.submit(ahead_of_time.variants_of_a_faulty_kernel, "sm_90").result()
    assert faulty.uses_float64
    assert faulty.spilled_bytes > 0


def test_no_kernel_uses_the_instructions_that_ptxas_miscompiles_for_hopper(variants, compiler_workers):
    assert not [variant.name for variant in variants["sm_90"].result() if variant.uses_wgmma]
    passes = compiler_workers.submit(ahead_of_time.machine_code_of_48_wide_mlps).result()
    assert [variant.name for variant, _ in passes] == ["_mlp", "_mlp_backward"]
    for variant, code in passes:
        assert "HMMA" in code
        assert "GMMA" not in code
        assert variant.spilled_bytes <= SPILLS["sm_90"].get(variant.name, 0)


def test_other_triton_programs_are_compiled_as_before(compiler_workers):
    theirs, *settings = compiler_workers.submit(ahead_of_time.another_program_after_nvs).result()
    assert theirs.uses_wgmma
    assert settings == [None, None]


@pytest.mark.parametrize("pattern", ["*.cubin", "clear.json", "__grp__*.json"])
def test_a_truncated_file_in_tritons_cache_is_compiled_again(compiler_workers, tmp_path, pattern):
    def compile_it():
        return compiler_workers.submit(ahead_of_time.compile_through_the_cache, tmp_path).result()

    code, _ = compile_it()
    (stored,) = tmp_path.rglob(pattern)
    stored.write_bytes(stored.read_bytes()[:50])
    assert [compile_it(), compile_it()] == [(code, False), (code, True)]


def test_tritons_cache_need_not_be_writable(compiler_workers, tmp_path):
    (tmp_path / "file").touch()
    for folder, disk_is_full in ((tmp_path / "file" / "cache", False), (tmp_path / "full", True)):
        code, _ = compiler_workers.submit(ahead_of_time.compile_through_the_cache, folder, disk_is_full).result()
        assert code.startswith(b"\x7fELF")
