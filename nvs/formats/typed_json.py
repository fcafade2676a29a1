"""Reading dataclasses from JSON that a user may have edited.

This uses no validation library, because training must run on GPU machines that have only torch and a few others.
"""

import math
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

Record = TypeVar("Record")


def dataclass_from_json(kind: type[Record], content: Any) -> Record:
    """Raise TypeError, naming the field, unless every value has the type that `kind` declares for it."""
    if not isinstance(content, dict):
        raise TypeError("it is not an object")
    declared, values = get_type_hints(kind), {}
    for name, value in content.items():
        if name not in declared or not _conforms(value, declared[name]):
            raise TypeError(f'"{name}" is unknown, or has the wrong kind of value')
        values[name] = tuple(value) if get_origin(declared[name]) is tuple else value
    return kind(**values)


def _conforms(value: Any, declared: Any) -> bool:
    origin, parts = get_origin(declared), get_args(declared)
    if origin is UnionType:
        return any(_conforms(value, part) for part in parts)
    if origin in (list, tuple):
        if not isinstance(value, list | tuple):
            return False
        wanted = parts[:1] * len(value) if origin is list or parts[-1] is ... else parts
        return len(value) == len(wanted) and all(map(_conforms, value, wanted))
    if declared is float:
        return type(value) is int or (type(value) is float and math.isfinite(value))
    return type(value) is (origin or declared)
