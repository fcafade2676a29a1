"""When, and in whose light, a model is shown: the options --time, --appearance and --blend."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import PurePosixPath

import numpy as np
import torch
from torch import Tensor

from nvs.arguments import check_number
from nvs.errors import NvsError
from nvs.models.base import Model, Viewpoint
from nvs.project.runs import Run

Times = float | tuple[float, float] | None


def stopped(model: Model, time: float | None) -> Model:
    """A model that stands still: one that moves is stopped at the `time`, or at its first."""
    if time is not None:
        _check_times(model, [time])
    return model.at_time(time)


def timed(viewpoints: list[Viewpoint], model: Model, time: Times) -> list[Viewpoint]:
    """At one `time`, or from one to another. By default, viewpoints without times sweep a model that moves."""
    if time is not None:
        ends = list(time) if isinstance(time, tuple | list) and len(time) == 2 else [time, time]
        _check_times(model, ends)
    elif model.time_range is not None and all(each.time is None for each in viewpoints):
        ends = list(model.time_range)
    else:
        return viewpoints
    times = np.linspace(ends[0], ends[1], len(viewpoints)).tolist()
    return [replace(viewpoint, time=each) for viewpoint, each in zip(viewpoints, times, strict=True)]


def lit(
    viewpoints: list[Viewpoint], run: Run | None, model: Model, names: str | Sequence[str] | None, blend: float | None
) -> list[Viewpoint]:
    """In the appearances of the photos with those `names`, in turn; or all at the place `blend` among them."""
    names = [names] if isinstance(names, str) else list(names or ())
    if blend is not None:
        check_number("--blend", blend, 0, 1)
        if len(names) < 2:
            raise NvsError("--blend lies between appearances. Name two photos or more, each with --appearance.")
    if not names:
        return viewpoints
    if run is None or model.appearances is None:
        raise NvsError("This model has only one appearance. Leave out --appearance, or train with --method nerf-w.")
    codes = _appearances(run, model, names)
    places = np.linspace(blend or 0, 1 if blend is None else blend, len(viewpoints)) * (len(names) - 1)
    return [
        replace(viewpoint, appearance=torch.lerp(codes[math.floor(place)], codes[math.ceil(place)], place % 1))
        for viewpoint, place in zip(viewpoints, places.tolist(), strict=True)
    ]


def _appearances(run: Run, model: Model, names: list[str]) -> Tensor:
    """[names, C]. A suffix does not count: processing may have changed it."""
    views = run.training_views
    numbers = {str(PurePosixPath(view.name).with_suffix("")): number for number, view in enumerate(views)}
    found = []
    for name in map(str, names):
        if (number := numbers.get(name, numbers.get(name.rpartition(".")[0]))) is None:
            raise NvsError(
                f"The run '{run.name}' was not trained on a photo called '{name}', so it has no such appearance. "
                f"Give a path below the project's images/, such as {views[0].name}."
            )
        found.append(number)
    return model.appearances[found]


def _check_times(model: Model, times: Sequence[object]) -> None:
    if model.time_range is None:
        raise NvsError("This model stands still. Leave out --time, or train with --method d-nerf.")
    first, last = model.time_range
    for time in times:
        if not (isinstance(time, Real) and first <= float(time) <= last):
            raise NvsError(
                f"--time must lie within the model's times, from {first!r} to {last!r}, and not at {time!r}."
            )
