import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nvs import resources
from tests.cli.running import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups are Linux's")

V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"
MACHINES = {
    "no groups": ({}, 8192),
    "version 2, limited further up": (
        {
            "proc/self/cgroup": "0::/jobs/a:b\n",
            f"{V2}/jobs/a:b/memory.max": "max\n",
            f"{V2}/jobs/memory.max": "5000\n",
            f"{V2}/jobs/memory.current": "4500\n",
            f"{V2}/jobs/memory.stat": "anon 1200\nactive_file 300\ninactive_file 3000\n",
        },
        3800,
    ),
    "version 1, in a container that sees its group as the root": (
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/x\n4:memory:/docker/x\n0::/\n",
            f"{V1}/memory.limit_in_bytes": "3000\n",
            f"{V1}/memory.usage_in_bytes": "2500\n",
            f"{V1}/memory.stat": "inactive_file 1\ntotal_inactive_file 700\n",
        },
        1200,
    ),
    "a limit above the machine's memory": (
        {"proc/self/cgroup": "0::/\n", f"{V2}/memory.max": "99999\n", f"{V2}/memory.current": "5\n"},
        8192,
    ),
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize("machine", MACHINES)
def test_free_memory_is_the_least_under_any_limit(tmp_path, monkeypatch, machine):
    files, free = MACHINES[machine]
    write_files(tmp_path, files | {"proc/meminfo": "MemTotal:  16 kB\nMemAvailable:   8 kB\nHugePages_Free: 0\n"})
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    assert resources.free_host_memory() == free
    assert [resources.threads_within_memory(4, free / share) for share in (0.1, 7, 100)] == [1, 3, 4]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert resources.free_host_memory() == free // 4


def test_other_systems_ask_psutil(monkeypatch):
    pytest.importorskip("psutil", reason="nvs does not need it on Linux; `make bounds` installs it")
    available = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    monkeypatch.setattr(resources, "sys", SimpleNamespace(platform="darwin"))
    assert resources.free_host_memory() == pytest.approx(available, abs=2 << 30)  # other programs come and go


UNDER_A_LIMIT = """
import resource, sys
from nvs.resources import free_host_memory
resource.setrlimit(getattr(resource, sys.argv[1]), (1 << 28, 1 << 28))
free = free_host_memory()
bytes(free - (1 << 22))
try:
    bytes(free + (1 << 22))
except MemoryError:
    print("refused")
"""


@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_free_memory_is_what_ulimit_lets_the_process_take(limit):
    assert run_python("-c", UNDER_A_LIMIT, limit)[0] == "refused\n"


CPU1 = "sys/fs/cgroup/cpu"
QUOTAS = {
    "no groups": ({}, 64),
    "version 2, unlimited": ({"proc/self/cgroup": "0::/\n", f"{V2}/cpu.max": "max 100000\n"}, 64),
    "version 2, a fraction of a core": ({"proc/self/cgroup": "0::/\n", f"{V2}/cpu.max": "20000 100000\n"}, 1),
    "version 2, more than the machine has": ({"proc/self/cgroup": "0::/\n", f"{V2}/cpu.max": "99000 1000\n"}, 64),
    "version 2, tighter further up": (
        {
            "proc/self/cgroup": "0::/pods/a/b\n",
            f"{V2}/pods/a/b/cpu.max": "800000 100000\n",
            f"{V2}/pods/a/cpu.max": "max 100000\n",
            f"{V2}/pods/cpu.max": "125000 50000\n",
        },
        3,
    ),
    "version 1, in a container that sees its group as the root": (
        {
            "proc/self/cgroup": "6:cpuset:/\n5:cpu,cpuacct:/docker/x\n0::/\n",
            f"{CPU1}/cpu.cfs_quota_us": "400000\n",
            f"{CPU1}/cpu.cfs_period_us": "100000\n",
        },
        4,
    ),
    "version 1, limited only further up": (
        {
            "proc/self/cgroup": "1:cpu:/jobs/a\n",
            f"{CPU1}/jobs/a/cpu.cfs_quota_us": "-1\n",
            f"{CPU1}/jobs/a/cpu.cfs_period_us": "100000\n",
            f"{CPU1}/jobs/cpu.cfs_quota_us": "600000\n",
            f"{CPU1}/jobs/cpu.cfs_period_us": "100000\n",
        },
        6,
    ),
}


@pytest.fixture
def large_machine(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    monkeypatch.setattr(resources.os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    return tmp_path


@pytest.mark.parametrize("machine", QUOTAS)
def test_cores_are_the_fewest_under_any_quota(large_machine, monkeypatch, machine):
    files, cores = QUOTAS[machine]
    write_files(large_machine, files)
    assert resources.usable_cores() == cores
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert resources.usable_cores() == max(1, cores // 2)


@pytest.mark.usefixtures("large_machine")
@pytest.mark.parametrize(
    ("value", "cores"), [("1", 1), (" 5 ", 5), ("4,2", 4), ("500", 64), ("", 64), ("0", 64), ("-3", 64), ("all", 64)]
)
def test_cores_obey_omp_num_threads(monkeypatch, value, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert resources.usable_cores() == cores


@pytest.mark.usefixtures("large_machine")
@pytest.mark.parametrize(("value", "cores"), [("1", 16), ("3", 3)])
def test_ranks_of_torchrun_keep_their_share_for_decoding_photos(monkeypatch, value, cores):
    for name, text in {"OMP_NUM_THREADS": value, "TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "4"}.items():
        monkeypatch.setenv(name, text)
    assert resources.usable_cores() == cores


@pytest.mark.parametrize(("fraction", "free"), [(1.0, 600), (0.5, 400), (0.05, 0)])
def test_free_gpu_memory_is_within_the_cap_on_the_allocator(monkeypatch, fraction, free):
    figures = {"mem_get_info": (500, 1000), "memory_reserved": 200, "memory_allocated": 100}
    for name, figure in (figures | {"get_per_process_memory_fraction": fraction}).items():
        monkeypatch.setattr(torch.cuda, name, lambda _, figure=figure: figure)
    assert resources.free_memory(SimpleNamespace(type="cuda")) == free
