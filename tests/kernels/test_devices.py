import ctypes
import sys
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.kernels import devices
from nvs.kernels.cpu.runtime import cache
from nvs.kernels.ops import mlp
from nvs.kernels.selftest import compare
from nvs.kernels.selftest.fields import run_field_kernels
from nvs.kernels.selftest.meshing import run_meshing_kernels
from nvs.kernels.selftest.splats import run_splat_kernels, run_splat_rendering

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Notes(progress.Reporter):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


def start_anew():
    """Forget what a process finds out only once."""
    for function in (devices._fault, devices._nvidia_card, devices._forbid_spilling, mlp.network_fault):
        function.cache_clear()


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    start_anew()
    yield
    start_anew()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Two pretended GPUs, whose results are the CPU's after `spoil`, `spoil_fields` or `spoil_fusion`."""
    truth = {geometry: run_splat_kernels(CPU, geometry=geometry) for geometry in (False, True)}
    state = SimpleNamespace(card="Card", triton="3.6.0", spoil=dict, spoil_fields=dict, spoil_fusion=dict, workloads=[])
    state.fraction = 1.0
    field_truth, fusion_truth = run_field_kernels(CPU, ()), run_meshing_kernels(CPU)

    def field_workload(device, networks):
        state.workloads.append(f"fields on {device}")
        return field_truth if device == CPU else state.spoil_fields(field_truth)

    def workload(device, *, geometry):
        state.workloads.append(str(device))
        return truth[geometry] if device == CPU else state.spoil(truth[geometry])

    def fusion_workload(device):
        return fusion_truth if device == CPU else state.spoil_fusion(fusion_truth)

    pretended = {
        "mem_get_info": lambda _: (6 << 30, 8 << 30),
        "memory_reserved": lambda _: 1 << 30,
        "get_per_process_memory_fraction": lambda _: state.fraction,
        "set_per_process_memory_fraction": lambda fraction, _: setattr(state, "fraction", fraction),
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_name": lambda _: state.card,
        "get_device_properties": lambda _: SimpleNamespace(name=state.card, total_memory=2**30),
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(devices, "run_splat_kernels", workload)
    monkeypatch.setattr(devices, "run_field_kernels", field_workload)
    monkeypatch.setattr(devices, "run_meshing_kernels", fusion_workload)
    for module in (devices, compare):
        monkeypatch.setattr(module, "triton_version", lambda: state.triton)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    return state


@pytest.mark.parametrize("name", ["", "gpu", "cuda:", "cuda:-1", "cuda:x", "cpu:0", "mps", "cpu\n", None, 0])
def test_a_bad_name_is_refused(name):
    with pytest.raises(NvsError, match="auto, cpu, cuda or cuda:N"):
        devices.choose_device(name)


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "run_splat_kernels", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with progress.reporting_to(notes := Notes()):
        assert devices.choose_device("auto") == CPU
    assert notes.texts == []
    with pytest.raises(NvsError, match="--device cpu"):
        devices.choose_device("cuda")
    report = devices.describe_machine()
    assert (report.gpus, report.gpu_in_use) == ([], False)
    assert "PyTorch" in report.why_no_gpu


def test_a_sound_gpu_is_taken(machine):
    chosen = [str(devices.choose_device(name)) for name in ("auto", "cuda", "cuda:1", "cpu")]
    assert chosen == ["cuda:0", "cuda:0", "cuda:1", "cpu"]
    with pytest.raises(NvsError, match="is cuda:1"):
        devices.choose_device("cuda:2")
    report = devices.describe_machine()
    assert report.gpus == [devices.Gpu("cuda:0", "Card", 2**30), devices.Gpu("cuda:1", "Card", 2**30)]
    assert (report.gpu_in_use, report.why_no_gpu) == (True, None)


def test_the_comparison_is_repeated_only_when_something_changes(machine):
    def compares_in_a_new_process():
        start_anew()
        machine.workloads.clear()
        devices.choose_device("cuda", ["splats"])
        assert "cuda:0" in machine.workloads
        assert "fields on cuda:0" not in machine.workloads
        return "cpu" in machine.workloads

    assert compares_in_a_new_process()
    assert not compares_in_a_new_process()
    machine.card = "Another"
    assert compares_in_a_new_process()
    machine.triton = "3.10.0+git1"
    assert compares_in_a_new_process()


def test_rendering_splats_does_not_test_their_training(machine, monkeypatch):
    truth = run_splat_rendering(CPU)
    monkeypatch.setattr(devices, "run_splat_rendering", lambda on: truth if on == CPU else machine.spoil(truth))
    assert devices.rendering_device("auto", "splats") == GPU
    assert machine.workloads == []
    start_anew()
    machine.card, machine.spoil = "Another", halved
    with pytest.raises(NvsError, match="image differs by 50"):
        devices.rendering_device("cuda", "splats")


def no_compiler(_):
    raise RuntimeError("Failed to find C compiler.\nAdvice")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"spoil": lambda results: results | {"gradient": results["gradient"] * 1.02}}, "gradient differs by 2.0%"),
        ({"spoil": lambda results: results | {"image": results["image"] * torch.nan}}, "image differs"),
        ({"spoil": no_compiler}, "Failed to find C compiler. They need"),
        ({"spoil_fields": lambda results: results | {"hash grid": results["hash grid"] * 0.9}}, "grid differs by 10"),
        ({"spoil_fields": lambda results: results | {"list of rays": results["list of rays"][1:]}}, "another size"),
        ({"spoil_fields": no_compiler}, "Failed to find C compiler"),
        ({"triton": None}, "need Triton 3.6"),
        ({"triton": "3.5.1"}, "need Triton 3.6"),
    ],
)
def test_an_unsound_gpu_is_never_taken(machine, change, cause):
    vars(machine).update(change)
    with progress.reporting_to(notes := Notes()):
        assert devices.choose_device("auto") == CPU
    (note,) = notes.texts
    assert cause in note
    start_anew()
    with pytest.raises(NvsError, match=cause):
        devices.choose_device("cuda")
    assert cause in devices.describe_machine().why_no_gpu


def halved(results):
    return {name: values / 2 for name, values in results.items()}


@pytest.mark.parametrize("fault", [halved, no_compiler])
@pytest.mark.parametrize(
    ("spoilt", "failing"), [("spoil", "splats"), ("spoil_fields", "fields"), ("spoil_fusion", "meshing")]
)
def test_a_failure_takes_the_gpu_only_from_what_failed(machine, spoilt, failing, fault):
    setattr(machine, spoilt, fault)
    for _ in range(2):  # the second time, the others have passed before
        start_anew()
        with progress.reporting_to(notes := Notes()):
            chosen = {group: devices.choose_device("auto", [group]) for group in ("splats", "fields")}
            chosen["meshing"] = devices.meshing_device(GPU)
        assert chosen == dict.fromkeys(chosen, GPU) | {failing: CPU}
        (note,) = notes.texts
        assert f"for {failing}" in note
    assert devices.describe_machine().gpu_in_use


def test_each_network_is_compared_once_and_a_failed_one_is_left_to_torch(machine, monkeypatch):
    """`meta` stands for the GPU, on which the kernel of a 48-wide network is wrong."""
    compared, launched = [], []

    def workload(function, rng, rows, widths, mixed):
        compared.extend([(widths[0], mixed)] * (rng.device == CPU))
        return {"output": torch.tensor(2.0 if rng.device != CPU and widths[0] == 48 else 1.0)}

    monkeypatch.setattr(mlp, "run_mlp", workload)
    monkeypatch.setattr(mlp, "_fused", lambda inputs, *_, mixed: launched.append(inputs.shape[1]))
    with progress.reporting_to(notes := Notes()):
        for width, mixed in [(32, True), (48, True), (32, False)] * 2:
            inputs, weights = torch.empty(5, width, device="meta"), torch.empty(width * 16, device="meta")
            mlp.mlp(inputs, weights, (width, 16), 3, mixed=mixed)
    assert compared == [(32, True), (48, True), (32, False)]
    assert launched == [32] * 4
    (note,) = notes.texts
    assert "MLP 48-16" in note


@pytest.mark.parametrize("widths", [(16, 16), (48, 64, 64, 16)])
def test_torchs_products_give_the_kernels_results(widths):
    def unfused(*arguments, mixed):
        return mlp._unfused(*arguments)

    with torch.enable_grad():
        ours, theirs = (mlp.run_mlp(each, compare.RandomInputs(CPU), 70, widths, True) for each in (unfused, mlp.mlp))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert all(values.any() for values in ours.values())


def test_a_self_test_runs_inside_inference_mode(machine):
    def workload(_):
        return mlp.run_mlp(mlp.mlp, compare.RandomInputs(CPU), 9, (16, 16), True)

    with torch.inference_mode():
        assert compare.find_fault("a network", GPU, workload) is None


def install_driver(monkeypatch, cards):
    def get_name(card, buffer, size):
        buffer.value = cards[0]
        return 0

    nvml = SimpleNamespace(
        nvmlInit_v2=lambda: 0,
        nvmlDeviceGetHandleByIndex_v2=lambda index, _: 0 if index < len(cards) else 2,
        nvmlDeviceGetName=get_name,
        nvmlShutdown=lambda: 0,
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda _: nvml)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.parametrize(
    ("system", "built", "remedy"),
    [("linux", False, "CUDA build"), ("win32", False, "triton-windows"), ("linux", True, "Update the driver")],
)
def test_a_card_that_torch_cannot_use_is_named(monkeypatch, system, built, remedy):
    install_driver(monkeypatch, [b"RTX 4070"])
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: built)
    monkeypatch.setattr(sys, "platform", system)
    with progress.reporting_to(notes := Notes()):
        assert devices.choose_device("auto") == devices.choose_device("cpu") == CPU
    (note,) = notes.texts
    assert "RTX 4070" in note
    assert remedy in note


@pytest.mark.parametrize(("cards", "visible"), [([], "0"), ([b"RTX 4070"], ""), ([b"RTX 4070"], "-1")])
def test_nothing_is_said_of_a_driver_without_cards_or_of_hidden_cards(monkeypatch, cards, visible):
    install_driver(monkeypatch, cards)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with progress.reporting_to(notes := Notes()):
        assert devices.choose_device("auto") == CPU
    assert notes.texts == []


def test_triton_is_found_under_its_name_for_windows(monkeypatch):
    def version(name):
        if name != "triton-windows":
            raise metadata.PackageNotFoundError(name)
        return "3.6.0.post26"

    monkeypatch.setattr(metadata, "version", version)
    assert compare.triton_version() == "3.6.0.post26"


@pytest.mark.parametrize(
    ("system", "release", "before", "after"),
    [
        ("win32", "11", 1.0, 6.75 / 8),
        ("linux", "6.6.87.2-microsoft-standard-WSL2", 1.0, 6.75 / 8),
        ("win32", "11", 0.5, 0.5),
        ("linux", "6.8.0-generic", 1.0, 1.0),
    ],
)
def test_gpu_memory_is_capped_where_it_would_spill_into_ram(machine, monkeypatch, system, release, before, after):
    machine.fraction = before
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(devices.platform, "release", lambda: release)
    assert devices.choose_device("cuda", []) == GPU
    assert machine.fraction == after
