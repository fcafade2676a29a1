from types import SimpleNamespace

import pytest
import torch

from nvs import progress
from nvs.errors import NvsError
from nvs.kernels import cache, devices
from nvs.kernels.field_trial import run_field_trial
from nvs.kernels.fusion_trial import run_fusion_trial
from nvs.kernels.trial import run_trial

CPU = torch.device("cpu")


class Notes(progress.Reporter):
    def __init__(self):
        self.texts = []

    def note(self, text):
        self.texts.append(text)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Two pretended GPUs, whose results are the CPU's after `spoil`, or for fields `spoil_fields`."""
    truth = {geometry: run_trial(CPU, geometry=geometry) for geometry in (False, True)}
    state = SimpleNamespace(card="Card", triton="3.6.0", spoil=dict, spoil_fields=dict, trials=[])
    field_truth = run_field_trial(CPU)

    def field_trial(device):
        state.trials.append(f"fields on {device}")
        return field_truth if device == CPU else state.spoil_fields(field_truth)

    def trial(device, *, geometry):
        state.trials.append(str(device))
        return truth[geometry] if device == CPU else state.spoil(truth[geometry])

    pretended = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_device_name": lambda _: state.card,
        "get_device_properties": lambda _: SimpleNamespace(name=state.card, total_memory=2**30),
    }
    for name, function in pretended.items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(devices, "run_trial", trial)
    monkeypatch.setattr(devices, "run_field_trial", field_trial)
    monkeypatch.setattr(devices, "run_fusion_trial", lambda device: run_fusion_trial(CPU))
    monkeypatch.setattr(devices, "_triton_version", lambda: state.triton)
    monkeypatch.setattr(cache, "cache_folder", lambda: tmp_path)
    devices._try_kernels.cache_clear()
    yield state
    devices._try_kernels.cache_clear()


@pytest.mark.parametrize("name", ["", "gpu", "cuda:", "cuda:-1", "cuda:x", "cpu:0", "mps", "cpu\n", None, 0])
def test_a_bad_name_is_refused(name):
    with pytest.raises(NvsError, match="auto, cpu, cuda or cuda:N"):
        devices.choose_device(name)


def test_without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "run_trial", None)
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
        devices._try_kernels.cache_clear()
        machine.trials.clear()
        devices.choose_device("cuda")
        assert "cuda:0" in machine.trials
        assert ("fields on cuda:0" in machine.trials) == ("cpu" in machine.trials)  # or every start would load them
        return "cpu" in machine.trials

    assert compares_in_a_new_process()
    assert not compares_in_a_new_process()
    machine.card = "Another"
    assert compares_in_a_new_process()
    machine.triton = "3.10.0+git1"
    assert compares_in_a_new_process()


def no_compiler(_):
    raise RuntimeError("Failed to find C compiler.\nAdvice")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"spoil": lambda results: results | {"gradient": results["gradient"] * 1.02}}, "gradient differs by 2.0%"),
        ({"spoil": lambda results: results | {"picture": results["picture"] * torch.nan}}, "picture differs"),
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
    devices._try_kernels.cache_clear()
    with pytest.raises(NvsError, match=cause):
        devices.choose_device("cuda")
    assert cause in devices.describe_machine().why_no_gpu
