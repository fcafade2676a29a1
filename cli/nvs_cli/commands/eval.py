"""This module defines the command `nvs eval`."""

from typing import Annotated

from typer import Option

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import counted, holes_lines


def eval(
    right_half: Annotated[
        bool,
        Option("--right-half", help="Score only that half of each photo, to compare with a run in changing light."),
    ] = False,
    lpips: Annotated[
        bool, Option("--lpips", help="Also measure LPIPS. It needs the lpips extra, and downloads 530 MB once.")
    ] = False,
    lpips_weights: Annotated[
        str | None,
        Option("--lpips-weights", metavar="NAME|DIR", help="VGG16 for LPIPS: its name on the model hub, or a folder."),
    ] = None,
    fid: Annotated[
        bool, Option("--fid", help="Also measure FID, on 50 views or more. It needs the fid extra, and 96 MB once.")
    ] = False,
    fid_weights: Annotated[
        str | None,
        Option("--fid-weights", metavar="NAME|DIR", help="Inception-v3 for FID: its name on the hub, or a folder."),
    ] = None,
    force: options.Overwrite = False,
    project: options.Project = None,
    run: options.Run = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Score a model on the photos that it held out."""
    with working(as_json):
        result = nvs.eval(**options.forwarded(locals()))
    views = counted(result.views, "held-out view" if result.split == "test" else "training view")
    views = f"the right halves of {views}" if result.right_half else views
    worst = min(result.per_view, key=lambda score: score.psnr)
    model = result.run if result.finished else f"{result.run}, at its last checkpoint"
    lines = [
        f"{model}: PSNR {result.psnr:.2f} dB and SSIM {result.ssim:.3f} on {views}.",
        f"The worst is {worst.name}, at {worst.psnr:.2f} dB.",
    ]
    if result.fid is not None:
        lines.insert(1, f"FID is {result.fid:.1f}; lower is better. Compare it only with that of the same views.")
    if result.lpips is not None:
        lines.insert(1, f"LPIPS is {result.lpips:.3f}; lower is better.")
    if result.foreground_psnr is not None:
        lines.insert(1, f"On the foreground alone, PSNR is {result.foreground_psnr:.2f} dB.")
    lines += holes_lines(result.holes)
    if fitted := result.fitted:
        lines.append(
            f"With each view's pose and exposure first fitted to its own photo, which flatters the model: "
            f"PSNR {fitted.psnr:.2f} dB and SSIM {fitted.ssim:.3f}."
        )
    lines.append(f"Wrote {result.metrics}, {result.comparison} and {result.curves}")
    conclude(result, as_json, lines, [suggestion("render", project=project, run=result.run)])
