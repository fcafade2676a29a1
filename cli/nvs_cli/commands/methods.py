"""This module defines the command `nvs methods`."""

from typing import Annotated, Any

from typer import Argument

import nvs
from nvs_cli import options
from nvs_cli.outcome import conclude, working
from nvs_cli.text import table


def methods(
    name: Annotated[str | None, Argument(metavar="[NAME]", help="The method whose settings to list.")] = None,
    as_json: options.Json = False,
) -> None:
    """List the methods that `nvs train --method` takes, or the settings of one for `nvs train --set`."""
    with working(as_json):
        result = nvs.methods(name)
    lines = table([{"method": each.name, "what it is": each.purpose} for each in result.methods])
    for each in result.settings:
        facts = [f"{_typed(value)} with {option}" for option, value in each.presets.items()]
        facts += [f"in {each.range}"] * bool(each.range) + ["not with --from"] * each.fixed
        lines += ["", f"{each.key}={_typed(each.default)}  {'; '.join(facts)}".rstrip(), f"    {each.description}"]
    then = [f"nvs train --method {name} --set KEY=VALUE"] if name else ["nvs train --method NAME", "nvs methods NAME"]
    conclude(result, as_json, lines, then)


def _typed(value: Any) -> str:
    """Write a value as --set takes it."""
    return (",".join(map(str, value)) or "[]") if isinstance(value, tuple) else str(value).lower()
