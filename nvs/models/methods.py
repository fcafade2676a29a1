"""The table of methods. A new method is one more entry here."""

from typing import Any

from nvs.errors import NvsError
from nvs.formats.records import record_from_json
from nvs.models.fields.method import Field
from nvs.models.learning import Method
from nvs.models.splats.method import Splat

METHODS: dict[str, type[Method]] = {method.name: method for method in (Splat, Field)}


def make_method(name: str, settings: dict[str, Any] | None = None) -> Method:
    if name not in METHODS:
        raise NvsError(f"There is no method called '{name}'. Choose from: {', '.join(METHODS)}.")
    try:
        return record_from_json(METHODS[name], settings or {})
    except TypeError as error:
        raise NvsError(f"These are not settings of the method '{name}': {error}.") from error
