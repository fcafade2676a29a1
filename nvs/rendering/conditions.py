"""This module applies the options that only some models heed: the time, the appearance, the focus and the aperture."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
import torch

from nvs.arguments import check_number
from nvs.errors import NvsError
from nvs.models.base import Model, Viewpoint
from nvs.project.runs import Run
from nvs.project.views import view_named

Times = float | tuple[float, float] | None


def freeze_time(model: Model, time: float | None) -> Model:
    """Return a static model. A dynamic one is frozen at `time`, or at its first time."""
    if time is not None:
        _check_times(model, [time])
    return model.at_time(time)


def with_times(viewpoints: list[Viewpoint], model: Model, time: Times) -> list[Viewpoint]:
    """Set one `time`, or sweep from one to another. By default, viewpoints without times sweep a dynamic model."""
    if time is not None:
        ends = list(time) if isinstance(time, tuple | list) and len(time) == 2 else [time, time]
        _check_times(model, ends)
    elif model.time_range is not None and all(each.time is None for each in viewpoints):
        ends = list(model.time_range)
    else:
        return viewpoints
    times = np.linspace(ends[0], ends[1], len(viewpoints)).tolist()
    return [replace(viewpoint, time=each) for viewpoint, each in zip(viewpoints, times, strict=True)]


def with_appearances(
    viewpoints: list[Viewpoint], run: Run | None, model: Model, names: str | Sequence[str] | None, blend: float | None
) -> list[Viewpoint]:
    """Interpolate through the named photos' appearance embeddings, or stay at the position `blend` among them."""
    names = [names] if isinstance(names, str) else list(names or ())
    if blend is not None:
        check_number("--blend", blend, 0, 1)
        if len(names) < 2:
            raise NvsError("--blend lies between appearances. Name two photos or more, each with --appearance.")
    if not names:
        return viewpoints
    if run is None or model.appearances is None:
        raise NvsError("This model has only one appearance. Leave out --appearance, or train with --method nerf-w.")
    embeddings = model.appearances[_photo_indices(run, names)]
    positions = np.linspace(blend or 0, 1 if blend is None else blend, len(viewpoints)) * (len(names) - 1)
    return [
        replace(viewpoint, appearance=torch.lerp(embeddings[math.floor(at)], embeddings[math.ceil(at)], at % 1))
        for viewpoint, at in zip(viewpoints, positions.tolist(), strict=True)
    ]


def with_focus(
    viewpoints: list[Viewpoint], model: Model, focus: float | None, aperture: float | None
) -> list[Viewpoint]:
    if focus is None and aperture is None:
        return viewpoints
    if model.focusing is None:
        raise NvsError("This model cannot be refocused. Leave out --focus and --aperture, or use --method light-field.")
    if focus is not None:
        check_number("--focus", focus, 1e-6, 1e9)
    if aperture is not None:
        check_number("--aperture", aperture, 0, 1)
    return [replace(viewpoint, focus=focus, aperture=aperture) for viewpoint in viewpoints]


def _photo_indices(run: Run, names: list[str]) -> list[int]:
    """Find the photos among the training views."""
    indices = {view.name: index for index, view in enumerate(run.training_views)}
    found = [view_named(run.project.views, str(name)).name for name in names]
    for name in found:
        if name not in indices:
            raise NvsError(
                f"The run '{run.name}' was not trained on a photo called '{name}', so it has no such appearance. "
                f"Name another, such as {next(iter(indices))}."
            )
    return [indices[name] for name in found]


def _check_times(model: Model, times: Sequence[object]) -> None:
    if model.time_range is None:
        raise NvsError("This model stands still. Leave out --time, or train with --method d-nerf.")
    first, last = model.time_range
    for time in times:
        if not (isinstance(time, Real) and first <= float(time) <= last):
            raise NvsError(
                f"--time must lie within the model's times, from {first!r} to {last!r}, and not at {time!r}."
            )
