import sys

import pytest

from nvs import resources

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


@pytest.mark.parametrize("machine", MACHINES)
def test_free_memory_is_the_least_under_any_limit(tmp_path, monkeypatch, machine):
    files, free = MACHINES[machine]
    for name, text in (files | {"proc/meminfo": "MemTotal:  16 kB\nMemAvailable:   8 kB\nHugePages_Free: 0\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_ROOT", tmp_path)
    assert resources.free_host_memory() == free
    assert [resources.affordable_threads(4, free / share) for share in (0.1, 7, 100)] == [1, 3, 4]
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert resources.free_host_memory() == free // 4
