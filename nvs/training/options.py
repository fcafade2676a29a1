"""The options of `nvs train`, checked, and the method, size and corrections that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch

from nvs import progress
from nvs.arguments import MAX_COUNT, check_choice, check_count
from nvs.errors import NvsError
from nvs.models.method import Method
from nvs.models.registry import METHODS, make_method
from nvs.models.settings import parse_settings
from nvs.project.directory import Project
from nvs.project.runs import Run
from nvs.training.budget import Budget, parse_duration
from nvs.training.weights import Weights, read_weights

_Method = TypeVar("_Method", bound=Method)

SIZES = ("small", "paper")
_LIMITS = {"steps": (0, MAX_COUNT), "holdout": (2, MAX_COUNT), "seed": (0, MAX_COUNT)}
_LIMITS |= {"max_splats": (16, 100_000_000), "gpus": (1, 64), "batch": (1, 1024)}
_ALLOWED_WITH_RESUME = ("resume", "name", "gpus", "device")
_MIN_PAPER_SHARE = 0.25  # of the paper's schedule; with less, its large model stays undertrained


@dataclass(frozen=True)
class TrainOptions:
    """`nvs.train` describes these. Making one refuses whatever is wrong regardless of the project."""

    method: str | None = None
    size: str | None = None
    time: str | float | None = None
    steps: int | None = None
    name: str | None = None
    resume: bool = False
    from_run: str | None = None
    weights: str | Path | None = None
    sources: int | Sequence[str] | None = None
    holdout: int | None = None
    seed: int | None = None
    refine_poses: bool | None = None
    appearance: bool | None = None
    max_splats: int | None = None
    settings: Mapping[str, object] | None = None
    gpus: int | None = None
    batch: int | None = None
    device: str = "auto"
    start_option: ClassVar[str] = "--from RUN"

    def __post_init__(self) -> None:
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) != each.default}
        for name, limits in _LIMITS.items():
            if name in given:
                check_count(_flag(name), given[name], *limits)
        refused = [
            _flag(name, value) for name, value in given.items() if name not in _ALLOWED_WITH_RESUME and value != {}
        ]
        if self.resume and refused:
            raise NvsError(
                f"--resume keeps a run's own settings, so leave out {' and '.join(refused)}. "
                f"To train a model further with others, use {self.start_option}."
            )
        if self.time is not None and self.steps is not None:
            raise NvsError("Give --time or --steps, not both.")
        if self.time is not None:
            parse_duration(self.time)
        if self.size is not None:
            check_choice("--size", self.size, SIZES)
        if not isinstance(self.settings, Mapping | None):
            raise NvsError('The settings must be a dictionary, such as {"ssim_weight": 0.1}.')
        if self.max_splats is not None and "max_splats" in (self.settings or ()):
            raise NvsError("Give --max-splats or --set max_splats, not both.")
        if self.sources is not None:
            check_count("--sources", self.sources if isinstance(self.sources, int) else len(self.sources), 1, MAX_COUNT)
        if self.from_run is not None and not (self.weights is None and self.sources is None):
            raise NvsError("A run from another keeps its weights and its photos. Leave out --weights and --sources.")

    @property
    def budget(self) -> Budget | None:
        if self.time is not None:
            return Budget(None, parse_duration(self.time))
        return None if self.steps is None else Budget(self.steps, None)


def _flag(name: str, value: object = None) -> str:
    word = {"from_run": "from", "settings": "set"}.get(name, name.replace("_", "-"))
    return f"--no-{word}" if value is False else f"--{word}"


def choose_weights(options: TrainOptions, parent: Run | None) -> Weights | None:
    """Return the weights that a feed-forward method starts from on a project: those given, or those that ship."""
    if options.weights is not None:
        return read_weights(Path(options.weights), options.method)
    if parent is not None or not (method := make_method(options.method or "splat")).traits.is_pretrained:
        return None
    if method.traits.shipped_weights is None:
        raise NvsError(
            f"{method.name} needs --weights. Make them with `nvs pretrain --method {method.name} SCENES -o FILE`."
        )
    return read_weights(method.traits.shipped_weights, method.name)


def choose_method(
    project: Project, options: TrainOptions, parent: Run | None, weights: Weights | None
) -> tuple[Method, dict[str, Any]]:
    """Return the method, at its paper's size if it has two, and the values of --set, which come after its size."""
    suited = [name for name, kind in METHODS.items() if project.has_poses or kind.traits.finds_poses]
    if parent is not None:
        method = make_method(parent.config.method, parent.config.settings, for_new_run=True)
    else:
        method = make_method(options.method or suited[0]) if weights is None else weights.method
    if method.name not in suited:
        raise NvsError(
            f"The project has no poses, and {method.name} cannot find them. "
            f"Use --method {suited[0]}, or have `nvs process --force` estimate them from the folder of photos."
        )
    values = checked_settings(method, options, f"'{parent.name}'" if parent else weights.path.name if weights else None)
    if options.max_splats is not None:
        if not hasattr(method, "max_splats"):
            raise NvsError(f"The method '{method.name}' has no splats. Leave out --max-splats.")
        method = method.updated({"max_splats": options.max_splats})
    return method, values


def checked_settings(method: Method, options: TrainOptions, start: str | None) -> dict[str, Any]:
    """Return the values of --set. `start` names the run or the weights that have fixed the model's size, if any."""
    if options.size is not None and (start is not None or method.small() is None):
        raise NvsError(f"{f'A run from {start}' if start else method.name} has only one size. Leave out --size.")
    values = parse_settings(type(method), method.name, options.settings or {})
    for name, value in values.items():
        if start is not None and method.specs()[name].fixed and value != getattr(method, name):
            raise NvsError(f"{name} is fixed when a model is made, so a run from {start} cannot change it.")
    return values


def fit_size_to_budget(
    method: _Method, size: str | None, budget: Budget | None, device: torch.device
) -> tuple[_Method, Budget | None]:
    """Fill in whichever of a published method's size and budget is None, to suit the other.

    At the small size a missing budget stays None, since `Method.default_seconds` suits that size.
    """
    if (small := method.small()) is None:
        return method, budget
    traits = method.traits
    if size == "paper" and budget is None:
        if device.type == "cpu":
            raise NvsError(
                f"The paper's {traits.paper_steps:,} steps of {method.name} would take a CPU days or more. "
                "Give --steps or --time, or leave out --size."
            )
        return method, Budget(traits.paper_steps, None)
    if size is None and device.type != "cpu":
        steps, seconds = (budget.steps or 0, budget.seconds or 0) if budget else (0, 0)
        share = steps / traits.paper_steps + seconds / (3600 * traits.paper_hours)
        size = "paper" if share >= _MIN_PAPER_SHARE else "small"
        other = "--size small overrides that" if size == "paper" else "--size paper gives the paper's"
        progress.note(f"{method.name} gets its {size} size, which suits this budget. {other}.")
    return (method if size == "paper" else small), budget


def settle_corrections(
    project: Project, options: TrainOptions, parent: Run | None, method: Method
) -> tuple[bool | None, bool | None]:
    """Return whether to refine poses and to fit exposure. None leaves it to the capture."""
    refine_poses, appearance, traits = options.refine_poses, options.appearance, method.traits
    if parent is not None:
        refine_poses = parent.config.refine_poses if refine_poses is None else refine_poses
        appearance = parent.config.appearance if appearance is None else appearance
    if not traits.takes_steps or traits.is_pretrained:
        if refine_poses or appearance:
            option = "--refine-poses" if refine_poses else "--appearance"
            reason = "takes the photos as they are" if traits.takes_steps else "does no training"
            raise NvsError(f"{method.name} {reason}, so it cannot correct the photos. Leave out {option}.")
        return False, False
    if refine_poses is False and not project.has_poses and parent is None:
        raise NvsError("The project has no poses, so the run must find them. Leave out --no-refine-poses.")
    return (
        True if refine_poses is None and traits.finds_poses else refine_poses,
        False if appearance is None and traits.has_own_appearance else appearance,
    )
