"""A method's settings (its hyperparameters): how they are declared, checked, and changed by `nvs train --set`."""

import ast
import difflib
import inspect
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Self, TypeVar, get_origin, get_type_hints

from nvs.arguments import coerce
from nvs.errors import NvsError
from nvs.models.base import Model

Renames = Mapping[str, str | None]
_Value = TypeVar("_Value")

_WORDS = {"true": True, "false": False, "none": None, "null": None}


@dataclass(frozen=True)
class SettingSpec:
    range: str  # such as "(0, 1]" or "{16, 32}", for each element of a tuple; empty for a bool
    description: str
    length: str  # the interval in which the length of a tuple lies
    fixed: bool  # it shapes or initializes the model, so a run that starts from another cannot change it

    def check(self, name: str, value: Any) -> None:
        if isinstance(value, tuple) and not _is_in(len(value), self.length):
            raise ValueError(f"the length of {name} must be in {self.length}, not {len(value)}")
        for number in value if isinstance(value, tuple) else [value]:
            if self.range and number is not None and not _is_in(number, self.range):
                raise ValueError(f"{name} must be in {self.range}, not {number}")


def setting(
    default: _Value, allowed: str | Set[float] | None, description: str, *, length: str = "[1, 16]", fixed: bool = False
) -> _Value:
    """Declare a dataclass field that users can set. A subclass that only gives it another default keeps the rest."""
    text = f"{{{str(sorted(allowed))[1:-1]}}}" if isinstance(allowed, Set) else allowed or ""
    return field(default=default, metadata={"spec": SettingSpec(text, description, length, fixed)})


class Settings:
    """The base of every method's frozen dataclass. A class's unused and renamed names add to its bases'."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    unused_settings: ClassVar[tuple[str, ...]] = ()  # inherited, but never read by this method
    # These map the names in runs that nvs 0.1.0 stored to today's. An old name must never get a new meaning.
    renamed_settings: ClassVar[Renames] = {}  # None stands for a setting that is gone
    renamed_tensors: ClassVar[Renames] = {}  # whole dot-separated parts, anywhere in a tensor's name
    # A stored run that lacks these settings gets these values, which keep the meaning of its model and other settings.
    added_settings: ClassVar[dict[str, float]] = {}
    # With these too it resumes on the schedule that it began. A new run `--from` it gets today's defaults instead.
    earlier_schedule: ClassVar[dict[str, float]] = {}

    def __post_init__(self) -> None:
        """Raise ValueError for a value out of its range. Subclasses add the rules that hold between settings."""
        for name, spec in self.specs().items():
            spec.check(name, getattr(self, name))

    def ignored_settings(self, model: Model) -> dict[str, str]:
        """The settings that have no effect on this model or beside the other settings, each with the reason."""
        return {}

    @classmethod
    @cache
    def specs(cls) -> dict[str, SettingSpec]:
        """The settings that users can change, in the order of their declaration."""
        unused, specs = {name for base in cls.__mro__ for name in vars(base).get("unused_settings", ())}, {}
        for base in reversed(cls.__mro__):
            for name in inspect.get_annotations(base):
                declared = vars(base).get("__dataclass_fields__", {}).get(name)
                if declared and "spec" in declared.metadata and name not in unused:
                    specs[name] = declared.metadata["spec"]
        return specs

    def updated(self, values: Mapping[str, Any]) -> Self:
        """A copy with the values that `parse_settings` returned."""
        with _refusing():
            return replace(self, **values)


def renames(kind: type, table: str) -> Renames:
    """Merge a class's `renamed_settings` or `renamed_tensors` with those of its bases."""
    return {old: new for base in reversed(kind.__mro__) for old, new in vars(base).get(table, {}).items()}


def parse_settings(kind: type[Settings], method: str, given: Mapping[str, object]) -> dict[str, Any]:
    """Check the keys of `given`, and convert its values to their settings' types. Text is read as --set reads it."""
    types, values = get_type_hints(kind), {}
    for name, value in given.items():
        if name not in kind.specs():
            close = difflib.get_close_matches(str(name).lower(), kind.specs(), 1)
            guess = f" Did you mean {close[0]}?" if close else ""
            raise NvsError(f"{method} has no setting {name!r}.{guess} `nvs methods {method}` lists its settings.")
        value = _literal(value) if isinstance(value, str) else value
        if get_origin(types[name]) is tuple and isinstance(value, int | float):
            value = [value]
        values[name] = coerce(f"The setting {name}", value, types[name])
        with _refusing():
            kind.specs()[name].check(name, values[name])
    return values


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise NvsError(f"Change --set: {error}.") from error


def _literal(text: str) -> object:
    """Read true, false, none, a number, or numbers with commas between them. Any other text is returned as it is."""
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return _WORDS[word] if (word := text.strip().lower()) in _WORDS else ast.literal_eval(word)
    return text


def _is_in(number: float, allowed: str) -> bool:
    numbers = [float(each) for each in allowed[1:-1].split(",")]
    if allowed[0] == "{":
        return number in numbers
    low, high = numbers
    return low < number < high or (number == low and allowed[0] == "[") or (number == high and allowed[-1] == "]")
