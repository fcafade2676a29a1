"""From the options of `nvs train` to a method, and whether that can serve them."""

import torch

from nvs import progress
from nvs.arguments import check_choice
from nvs.errors import NvsError
from nvs.models.method import Capped, Method, Shrinkable
from nvs.models.registry import METHODS, make_method
from nvs.project.directory import Project
from nvs.project.runs import Run
from nvs.training.budget import Budget

_PAPER_SHARE = 0.25  # of the paper's schedule; with less, its large model stays undertrained


def choose_method(
    project: Project, name: str | None, parent: Run | None, size: str | None, surface: bool, max_splats: int | None
) -> Method:
    """By default the first that suits the project. It is still at the paper's size, if it has several."""
    suited = [each for each, kind in METHODS.items() if project.has_poses or kind.traits.finds_poses]
    chosen = make_method(name or suited[0], None if parent is None else parent.config.settings)
    if chosen.name not in suited:
        raise NvsError(
            f"The project has no poses, and {chosen.name} cannot find them. "
            f"Use --method {suited[0]}, or have `nvs process --force` estimate them from the folder of photos."
        )
    if size is not None:
        check_choice("--size", size, ("small", "paper"))
        if parent is not None or not isinstance(chosen, Shrinkable):
            raise NvsError(f"{'A run from another' if parent else chosen.name} has only one size. Leave out --size.")
    chosen = chosen.for_surfaces() if surface else chosen
    if max_splats is not None:
        if not isinstance(chosen, Capped):
            raise NvsError(f"The method '{chosen.name}' has no splats. Leave out --max-splats.")
        chosen = chosen.capped_at(max_splats)
    return chosen


def fit_size_to_budget(method: Method, size: str | None, budget: Budget, device: torch.device) -> tuple[Method, Budget]:
    """Fill in whichever of a published method's size and budget the user left open, to suit the other.

    The usual budget of minutes suits the small size, and is left for `Method.default_seconds` to give.
    """
    if not isinstance(method, Shrinkable):
        return method, budget
    traits, is_open = method.traits, budget.steps is None and budget.seconds is None
    if size == "paper" and is_open:
        if device.type == "cpu":
            raise NvsError(
                f"The paper's {traits.paper_steps:,} steps of {method.name} would take a CPU days or more. "
                "Give --steps or --time, or leave out --size."
            )
        return method, Budget(traits.paper_steps, None)
    if size is None and device.type != "cpu":
        share = (budget.steps or 0) / traits.paper_steps + (budget.seconds or 0) / (3600 * traits.paper_hours)
        size = "paper" if share >= _PAPER_SHARE else "small"
        other = "--size small overrides that" if size == "paper" else "--size paper gives the paper's"
        progress.note(f"{method.name} gets its {size} size, which suits this budget. {other}.")
    return (method if size == "paper" else method.small()), budget


def settle_corrections(
    has_poses: bool, method: Method, refine_poses: bool | None, appearance: bool | None
) -> tuple[bool | None, bool | None]:
    """Fill in those that the method decides. What stays None follows the capture."""
    traits = method.traits
    if not traits.takes_steps:
        if refine_poses or appearance:
            option = "--refine-poses" if refine_poses else "--appearance"
            raise NvsError(f"{method.name} does no training, so it cannot correct the photos. Leave out {option}.")
        return False, False
    if refine_poses is False and not has_poses:
        raise NvsError("The project has no poses, so the run must find them. Leave out --no-refine-poses.")
    return (
        True if refine_poses is None and traits.finds_poses else refine_poses,
        False if appearance is None and traits.has_own_appearance else appearance,
    )
