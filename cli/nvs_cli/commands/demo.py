"""This module defines the command `nvs demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import nvs
from nvs_cli import options
from nvs_cli.commands.run import conclude_run
from nvs_cli.outcome import working


def demo(
    time: options.Time = None,
    steps: options.Steps = None,
    force: Annotated[
        bool, Option("--force", help="Replace an earlier demo's cameras and scores, if they are not as it left them.")
    ] = False,
    project: Annotated[
        Path | None,
        Option("--project", "-p", metavar="DIR", readable=False, help="Where to write. By default ./nvs-demo."),
    ] = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Do the whole job on generated photos."""
    with working(as_json):
        result = nvs.demo(project=project, time=time, steps=steps, device=device, force=force)
    scores = []
    if result.finished:
        scores.append(f"Wrote {result.comparison}")
        scores.append(f"PSNR {result.psnr:.2f} dB and SSIM {result.ssim:.3f} on {result.views} held-out photos.")
    conclude_run(result, as_json, scores)
