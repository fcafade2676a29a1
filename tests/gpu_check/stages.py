"""The list of checks, and running them."""

import sys
import time
import traceback
from functools import partial

from tests.gpu_check import fields, splats
from tests.gpu_check.main_job import run_the_main_job


def stages(device, root, sizes):
    found = {}
    for title, checks, method in (("Splats", splats, "splat"), ("Fields", fields, "field")):
        found |= {
            f"{title}: kernels against their references": partial(checks.compare_with_references, device),
            f"{title}: large inputs against the CPU, repeated": partial(checks.look_for_races, device, sizes),
            f"{title}: host waits": partial(checks.count_host_waits, device, root),
            f"{title}: times": partial(checks.time_stages, device, sizes),
            f"{title}: training, scoring and rendering": partial(run_the_main_job, device, root, sizes, method),
        }
    return found


def run_stages(named_stages):
    """Returns the names of those that failed. All run, since time on a GPU is scarce."""
    failed = []
    for name, stage in named_stages.items():
        print(name, flush=True)
        began = time.perf_counter()
        try:
            stage()
        except Exception:
            traceback.print_exc(file=sys.stdout)
            failed.append(name)
        print(f"  {'FAILED' if name in failed else 'passed'} in {time.perf_counter() - began:.0f} s", flush=True)
    return failed
