"""This module defines the command `nvs pretrain`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import nvs
from nvs.resources import torchrun_rank
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.suggestions import suggestion
from nvs_cli.text import training_facts


def pretrain(
    output: Annotated[Path, options.output("The file of weights. Its log and checkpoints go in FILE.run.")],
    scenes: Annotated[
        list[str] | None,
        Argument(
            metavar="SCENES...",
            help="Projects or a folder of them, RealEstate10K, CO3D, generated:scenes or generated:objects.",
        ),
    ] = None,
    method: Annotated[
        str | None, Option("--method", metavar="NAME", help="A feed-forward method of `nvs methods`.")
    ] = None,
    size: options.Size = None,
    time: options.Time = None,
    steps: options.Steps = None,
    resume: Annotated[bool, Option("--resume", help="Go on with the run that writes -o.")] = False,
    weights: Annotated[
        Path | None, Option("--weights", metavar="FILE", readable=False, help="Start from these earlier weights.")
    ] = None,
    seed: options.Seed = None,
    settings: options.Settings = None,
    gpus: options.Gpus = None,
    batch: options.Batch = None,
    force: Annotated[bool, Option("--force", help="Replace the file of weights and its run.")] = False,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Train a feed-forward method on many scenes, for `nvs train --weights`.

    Without --time or --steps it takes an hour. Ctrl-C leaves weights that can be used, and a run that can be resumed.
    """
    arguments, quiet = dict(locals()), bool(torchrun_rank())  # only the main rank reports progress and the result
    with working(as_json and not quiet, silently=quiet):
        result = nvs.pretrain(**options.forwarded(arguments, settings=options.by_key(settings)))
    if quiet:
        return
    lines = [f"Wrote {result.weights}: {training_facts(result)}."]
    then = [suggestion("train", "--weights", str(result.weights), project=None)]
    if not result.finished:
        lines.append("Pretraining was interrupted. The weights can be used as they are, and the run can be resumed.")
        then.insert(0, suggestion("pretrain", "--resume", "-o", str(result.weights), project=None))
    conclude(result, as_json, lines, then, finished=result.finished)
