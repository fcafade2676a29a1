"""`nvs.methods` describes the methods, and the settings of one."""

from dataclasses import dataclass
from typing import Any

from nvs.arguments import coerce_arguments
from nvs.models.method import Method
from nvs.models.registry import METHODS, make_method
from nvs.training.options import SIZES


@dataclass(frozen=True)
class MethodSummary:
    name: str
    purpose: str
    sizes: list[str]  # what `train` takes as its `size`; empty if there is no choice


@dataclass(frozen=True)
class SettingSummary:
    key: str
    default: Any  # at the small size, if the method has two
    presets: dict[str, Any]  # under "--size paper", its default at that size, if that is another
    range: str  # an interval, or a set of choices, for each number; empty for true or false
    fixed: bool  # a run that starts from another cannot change it
    description: str


@dataclass(frozen=True)
class MethodsResult:
    methods: list[MethodSummary]
    settings: list[SettingSummary]  # of the method that was named


@coerce_arguments()
def methods(name: str | None = None) -> MethodsResult:
    """List what `train` takes as its `method`. With a `name`, list only that method, and its settings."""
    chosen = [make_method(each) for each in (METHODS if name is None else [name])]
    summaries = [MethodSummary(each.name, each.purpose, list(SIZES) if each.small() else []) for each in chosen]
    return MethodsResult(summaries, [] if name is None else _settings(chosen[0]))


def _settings(paper: Method) -> list[SettingSummary]:
    usual, rows = paper.small() or paper, []
    for key, spec in usual.specs().items():
        default = getattr(usual, key)
        presets = {} if getattr(paper, key) == default else {"--size paper": getattr(paper, key)}
        rows.append(SettingSummary(key, default, presets, spec.range, spec.fixed, spec.description))
    return rows
