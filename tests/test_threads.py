"""Libraries size their thread pools when they load, so each case has a process of its own."""

import sys

import pytest

from nvs.resources import cpu_quota, scheduled_cores
from tests.cli.running import run_python

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or min(scheduled_cores(), cpu_quota() or 2) < 2, reason="needs Linux and two cores"
)
UNSET = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OMP_WAIT_POLICY", "OPENCV_FOR_THREADS_NUM"])

# The process's own control group is replaced by one with a quota of one core.
IN_A_CONTAINER = """
import io, pathlib, sys
if sys.argv[1] == "torch first":
    import torch
files = {"/proc/self/cgroup": "0::/", "/sys/fs/cgroup/cpu.max": "100000 100000"}
real_open = pathlib.Path.open
def fake_open(path, mode="r", *arguments, **options):
    if str(path) not in files:
        return real_open(path, mode, *arguments, **options)
    return io.BytesIO(files[str(path)].encode()) if "b" in mode else io.StringIO(files[str(path)])
pathlib.Path.open = fake_open
import nvs, torch, cv2
print(torch.get_num_threads(), cv2.getNumThreads())
"""

# A thread that spins through the pauses never sleeps, whereas one that waits passively sleeps in each of them.
SLEEPS_OF_OPENMP_THREADS = """
import resource, time, torch, nvs
torch.set_num_threads(2)
def sleeps():
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
values, before = torch.zeros(1 << 17), sleeps()
for _ in range(200):
    values.add_(1)
    end = time.perf_counter() + 5e-4
    while time.perf_counter() < end:
        pass
print(sleeps() - before)
"""

FORKED_AFTER_WORK = """
import os, signal, nvs, torch
torch.set_num_threads(2)
values = torch.zeros(1 << 20).add_(1)
child = os.fork()
signal.alarm(60)
total = int(values.add_(1).sum())
if not child:
    os._exit(total != 2 << 20)
print(total, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("order", ["nvs first", "torch first"])
def test_torch_and_opencv_obey_a_quota(order):
    assert run_python("-c", IN_A_CONTAINER, order, **UNSET)[0] == "1 1\n"


@pytest.mark.parametrize(("given", "expected"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_importing_nvs_sets_the_wait_policy_unless_it_is_given(given, expected):
    script = "import os, sys, nvs; print(os.environ['OMP_WAIT_POLICY'], 'torch' in sys.modules)"
    assert run_python("-c", script, OMP_WAIT_POLICY=given)[0] == f"{expected} False\n"


def test_idle_threads_sleep_even_if_torch_was_imported_first():
    assert int(run_python("-c", SLEEPS_OF_OPENMP_THREADS, **UNSET)[0]) > 150


def test_torch_works_in_a_forked_child_and_goes_on_in_its_parent():
    assert run_python("-c", FORKED_AFTER_WORK, **UNSET)[0].split() == [str(2 << 20), "0"]
