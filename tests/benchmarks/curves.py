"""Held-out PSNR against the training loop's wall time, collected from all rows."""

from nvs.formats.images.plot import line_plot
from nvs.formats.images.png import write_png
from tests.benchmarks.figures import aligned


def _curves(results):
    """For each scene and system, its (seconds, PSNR) in order."""
    scenes = {}
    figures = (figure for row in results.values() for figure in row if figure.curve and figure.value is not None)
    for scene, system, seconds, psnr in sorted((*figure.curve, figure.value) for figure in figures):
        scenes.setdefault(scene, {}).setdefault(system, []).append((seconds, psnr))
    return scenes


def table(results):
    cells = [
        (scene, system, ", ".join(f"{psnr:.2f} dB in {seconds:.0f} s" for seconds, psnr in points))
        for scene, systems in _curves(results).items()
        for system, points in systems.items()
    ]
    return aligned(cells) if cells else ""


def plot(results, folder):
    """A picture for each scene with several points. Returns a remark for each."""
    remarks = []
    for scene, systems in _curves(results).items():
        if sum(map(len, systems.values())) > 1:
            series = {system: tuple(zip(*points, strict=True)) for system, points in systems.items()}
            write_png(folder / f"{scene}.png", line_plot(series, "seconds", "PSNR, dB", title=scene, log_x=True))
            remarks.append(f"PSNR against time is drawn in {folder / scene}.png.")
    return remarks
