"""nvs.methods"""

from dataclasses import dataclass

from nvs.models.method import Shrinkable
from nvs.models.registry import METHODS


@dataclass(frozen=True)
class MethodSummary:
    name: str
    purpose: str
    sizes: list[str]  # what `train` takes as its `size`; empty if there is no choice


@dataclass(frozen=True)
class MethodsResult:
    methods: list[MethodSummary]


def methods() -> MethodsResult:
    """What `train` takes as its `method`."""
    return MethodsResult(
        [
            MethodSummary(name, method.purpose, ["small", "paper"] if issubclass(method, Shrinkable) else [])
            for name, method in METHODS.items()
        ]
    )
