"""Measure pose estimation on real captures, and the four commands with their defaults."""

import numpy as np

from tests.benchmarks import scoring
from tests.benchmarks.figures import Figure, no_slower
from tests.benchmarks.measuring import nvs, peak


def poses(bench, folder, *, source, check, min_posed=None, repeats=3, share=1.1):
    """Report the worst of several runs, since COLMAP's result varies.

    `check(poses, data)` returns figures with upper limits. By default, as many photos must be posed as by the baseline.
    It may take that `share` of the baseline's time.
    """

    def process(version, repeat):
        project = version.folder(folder) / f"project-{repeat}"
        done = version.nvs("process", bench.data / source, "-p", project)
        return done, check(scoring.read_poses(project / "transforms.json"), bench.data)

    (runs, checks), (old_runs, old_checks) = (zip(*each, strict=True) for each in bench.interleave(process, repeats))
    posed, old_posed = (min(run.result["views"] for run in each) for each in (runs, old_runs))
    figures = [Figure("photos posed", posed, at_least=min_posed or old_posed, note=f"baseline {old_posed}")]
    for index, first in enumerate(checks[0]):
        worst, old_worst = (float(np.max([run[index].value for run in each])) for each in (checks, old_checks))
        figures.append(Figure(first.name, worst, at_most=first.at_most, note=f"baseline {old_worst:.3g}"))
    return [*figures, no_slower("nvs process, s", runs, old_runs, share), Figure("peak memory, GB", peak(*runs))]


def against_truth(poses, data, *, truth, max_error):
    positions, rotations = scoring.pose_errors(poses, scoring.read_poses(data / truth))
    return [
        Figure("median position error, %", np.median(positions), at_most=max_error),
        Figure("median rotation error, degrees", np.median(rotations)),
    ]


def against_gps(poses, data):
    distances = scoring.gps_distances(poses, scoring.read_gps(data / "lund"))
    return [Figure("largest distance from a GPS fix, m", distances.max(), at_most=20)]


def against_roll(poses, data):
    return [Figure("largest roll, degrees", scoring.rolls(poses).max(), at_most=30)]


def against_jumps(poses, data):
    return [Figure("largest jump between frames, orbit radii", scoring.jumps(poses).max(), at_most=0.5)]


def _four_commands(bench, project, source, nvs, **environment):
    later = {"train": (), "render": ("--path", "orbit"), "export-mesh": ()}
    commands = {"process": (bench.data / source,)} | {name: (*later[name], "--device", bench.device) for name in later}
    return {name: nvs(name, *arguments, "-p", project, **environment) for name, arguments in commands.items()}


def demo(bench, folder):
    def run(version, _):
        cache = version.folder(folder) / "kernels"
        return version.nvs("demo", "-p", version.project(folder), "--device", bench.device, NVS_CACHE_DIR=cache)

    new, old = bench.interleave(run)
    return [
        no_slower("wall time with compiling, s", new, old),
        Figure("held-out PSNR, dB", new[0].result["psnr"], note=f"baseline {old[0].result['psnr']:.2f}"),
        Figure("peak memory, GB", new[0].peak_gb),
    ]


def own_capture(bench, folder, *, source, min_posed, gps=False):
    done = _four_commands(bench, folder / "project", source, nvs)
    posed = done["process"].result["views"]
    given = posed + len(done["process"].result["left_out"])
    figures = [Figure("posed, %", 100 * posed / given, at_least=min_posed, note=f"{posed} of {given}")]
    if gps:
        cameras, fixes = scoring.read_poses(folder / "project/transforms.json"), scoring.read_gps(bench.data / source)
        figures.append(Figure("spacing against GPS, % off", scoring.gps_spacing_error(cameras, fixes), at_most=5))
    return [
        *figures,
        Figure("nvs process, s", done["process"].seconds),
        Figure("all four commands, s", sum(each.seconds for each in done.values())),
        Figure("PSNR on the training photos, dB", done["train"].result["training_psnr"]),
    ]
