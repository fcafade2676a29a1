"""No state of the cache may stop a kernel or change its results."""

import errno
from pathlib import Path

import numpy as np
import pytest
import torch

from nvs import progress
from nvs.kernels.cpu.runtime import cache
from nvs.kernels.cpu.runtime.jit import Kernel
from tests.kernels.test_devices import Notes


def double(jobs, values):
    for job in jobs:
        values[job] *= 2


def came_from_the_cache(dtype=torch.float32):
    """Run the kernel as a new process would, and check its results."""
    kernel, values = Kernel(double), torch.arange(5, dtype=dtype)
    kernel(values, jobs=5)
    assert values.tolist() == [0, 2, 4, 6, 8]
    return bool(kernel.compiled._cache_hits)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("NVS_CACHE_DIR", str(tmp_path / "cache"))
    cache.cache_folder.cache_clear()
    yield tmp_path / "cache"
    cache.cache_folder.cache_clear()


def test_each_signature_is_compiled_once(root):
    assert [came_from_the_cache(dtype) for dtype in (torch.float32, torch.int64) * 2] == [False, False, True, True]


def test_a_changed_constant_compiles_the_kernel_again(root, monkeypatch):
    came_from_the_cache()
    monkeypatch.setitem(double.__globals__, "IMPORTED", 1)
    assert [came_from_the_cache(), came_from_the_cache()] == [False, True]


def flip_a_bit(content):
    place = np.random.default_rng(0).integers(len(content))
    return content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda content: b"", lambda content: content[:-100], lambda content: bytes(len(content)), flip_a_bit]
)
def test_a_damaged_file_is_compiled_again_and_replaced(root, damage):
    came_from_the_cache()
    (stored,) = root.glob("*/*")
    stored.write_bytes(damage(stored.read_bytes()))
    assert [came_from_the_cache(), came_from_the_cache()] == [False, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_more_is_still_read_and_is_mentioned_once(root, monkeypatch, code):
    came_from_the_cache()
    before, write = sorted(root.rglob("*")), Path.write_bytes

    def write_a_little(path, content):
        write(path, content[:100])
        raise OSError(code, "the cause")

    monkeypatch.setattr(Path, "write_bytes", write_a_little)
    with progress.reporting_to(notes := Notes()):
        assert came_from_the_cache()
        assert not came_from_the_cache(torch.int64)
        assert not came_from_the_cache(torch.int32)
    (note,) = [text for text in notes.texts if "NVS_CACHE_DIR" in text]
    assert f"{root} (the cause)" in note
    assert sorted(root.rglob("*")) == before


def test_a_cache_folder_that_is_a_file_is_left_alone(root):
    root.write_text("mine")
    assert not came_from_the_cache()
    assert root.read_text() == "mine"


def test_a_user_without_a_home_needs_no_cache(root, monkeypatch):
    def no_home():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", no_home)
    for name in ("NVS_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert not came_from_the_cache()
