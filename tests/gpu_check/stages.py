"""The list of checks, running them, and the report on them."""

import io
import platform
import sys
import time
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial

import torch

import nvs
from nvs.kernels.selftest.compare import triton_version
from tests.gpu_check import fields, splats
from tests.gpu_check.main_job import run_the_main_job
from tests.gpu_check.methods import check_method


@dataclass(frozen=True)
class Outcome:
    name: str
    seconds: float
    figures: str  # what the stage printed
    error: str | None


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
    for title, checks in (("Fields", fields), ("Splats", splats)):
        found[f"{title}: CUDA graphs"] = partial(checks.check_graphs, device, root, sizes)
    return found | {f"Method {name}": partial(check_method, device, name) for name in sizes.methods}


def run_stages(named_stages):
    """Returns their outcomes. All run, since time on a GPU is scarce."""
    outcomes = []
    for name, stage in named_stages.items():
        print(name, flush=True)
        began, error = time.perf_counter(), None
        try:
            with redirect_stdout(figures := io.StringIO()):
                stage()
        except Exception as raised:
            traceback.print_exc(file=sys.stdout)
            place = traceback.extract_tb(raised.__traceback__)[-1]
            error = f"{type(raised).__name__} in {place.name}: {' '.join(str(raised).split())[:300]}"
        outcomes.append(Outcome(name, time.perf_counter() - began, figures.getvalue(), error))
        print(f"{figures.getvalue()}  {'FAILED' if error else 'passed'} in {outcomes[-1].seconds:.0f} s", flush=True)
    return outcomes


def report(device, outcomes):
    """One block of Markdown, with the card, the software, and every stage's result and figures."""
    card = torch.cuda.get_device_properties(device)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    lines = [
        f"nvs {nvs.__version__} on {card.name}, {architecture}, {card.total_memory / 2**30:.0f} GiB",
        f"torch {torch.__version__}, {toolkit}, Triton {triton_version()}, Python {platform.python_version()}, "
        f"{platform.system()} {platform.machine()}, {torch.get_num_threads()} CPU threads",
        f"{sum(not each.error for each in outcomes)} of {len(outcomes)} stages passed",
        "",
    ]
    for each in outcomes:
        lines += [f"{'FAIL' if each.error else 'pass'} {each.name} ({each.seconds:.0f} s)", *each.figures.splitlines()]
        lines += [f"  {each.error}"] if each.error else []
    return "\n".join(["```", *lines, "```"])
