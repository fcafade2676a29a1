"""This module defines the command `nvs train`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Option

import nvs
from nvs.resources import torchrun_rank
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import poor_fit_lines, training_facts


def train(
    method: Annotated[
        str | None, Option("--method", metavar="NAME", help="splat (the default), field, or another of `nvs methods`.")
    ] = None,
    size: options.Size = None,
    time: options.Time = None,
    steps: options.Steps = None,
    name: Annotated[
        str | None, Option("--name", metavar="RUN", help="The run's name. By default METHOD-1, METHOD-2 and so on.")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run --name, or with the latest unfinished one.")
    ] = False,
    from_run: Annotated[str | None, Option("--from", metavar="RUN", help="Start from this run's model.")] = None,
    weights: Annotated[
        Path | None,
        Option(
            "--weights", metavar="FILE", readable=False, help="Apply the result of `nvs pretrain`. A budget tunes it."
        ),
    ] = None,
    sources: Annotated[
        str | None,
        Option("--sources", metavar="N|NAMES", help="Use only so many photos, or those named, with commas between."),
    ] = None,
    holdout: options.Holdout = None,
    seed: options.Seed = None,
    refine_poses: Annotated[
        bool | None,
        Option("--refine-poses/--no-refine-poses", help="Correct each photo's pose. The default follows the capture."),
    ] = None,
    appearance: Annotated[
        bool | None,
        Option(
            "--appearance/--no-appearance",
            help="Fit each photo's exposure and white balance, and vignetting. The default follows the capture.",
        ),
    ] = None,
    max_splats: Annotated[
        int | None,
        Option("--max-splats", metavar="N", help="Grow to this many. By default it follows the budget and memory."),
    ] = None,
    settings: options.Settings = None,
    gpus: options.Gpus = None,
    batch: options.Batch = None,
    view: Annotated[bool, Option("--view", help="Show the run in a browser while it trains.")] = False,
    host: options.Host = "127.0.0.1",
    port: options.Port = 8080,
    project: options.Project = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Fit a model to the project's photos, as a new run.

    Without --time or --steps, the budget follows the capture and the device. Ctrl-C leaves a model that can be used,
    and resumed.
    """
    arguments, quiet = dict(locals()), bool(torchrun_rank())  # only the main rank reports progress and the result
    with working(as_json and not quiet, silently=quiet):
        result = nvs.train(**options.forwarded(arguments, settings=options.by_key(settings), sources=_sources(sources)))
    if quiet:
        return
    lines = [f"Wrote {result.model}: {training_facts(result)}."]
    if corrected := [what for what, on in (("pose", result.refine_poses), ("exposure", result.appearance)) if on]:
        lines.append(f"It also fitted each photo's {' and '.join(corrected)}.")
    lines += poor_fit_lines(result.poor_fits)
    then = [suggestion("render", project=result.project, run=result.run)]
    if not result.finished:
        lines.append("Training was interrupted. The model can be used as it is, and the run can be resumed.")
        then.insert(0, suggestion("train", "--resume", "--name", result.run, project=result.project))
    elif result.held_out:
        then.append(suggestion("eval", project=result.project, run=result.run))
    conclude(result, as_json, lines, then, finished=result.finished)


def _sources(text: str | None) -> int | list[str] | None:
    """A number with a leading zero is a photo's name."""
    if text is None:
        return None
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,8}", text) else [name.strip() for name in text.split(",")]
