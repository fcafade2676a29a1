"""This module does what every command shares: it shows progress, explains a failure, and prints the result."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import Any, NoReturn

import typer

from nvs.errors import NvsError, translate_oom
from nvs_cli.interrupts import reliable_interrupts
from nvs_cli.text import say

FAILED, INTERRUPTED = 1, 130


@contextmanager
def working(as_json: bool, *, silently: bool = False) -> Iterator[None]:
    """Wrap a command's call. Any error that is not explained here is a bug in nvs, and keeps its traceback."""
    try:
        with translate_oom():
            from nvs_cli.reporters import showing_progress  # not at the top: --help has no use for rich

            with nullcontext() if silently else showing_progress(), reliable_interrupts():
                yield
    except KeyboardInterrupt:
        _stop("Interrupted.", as_json, INTERRUPTED)
    except Exception as error:
        if (message := _explanation(error)) is None:
            raise
        _stop(message, as_json, FAILED)


def conclude(
    result: Any, as_json: bool, lines: Iterable[str], then: Iterable[str] = (), *, finished: bool = True
) -> None:
    """Print `lines`, and suggest the commands `then`. `result` is the dataclass that --json prints."""
    for line in [*lines, *(f"{'  or:' if index else 'Next:'} {command}" for index, command in enumerate(then))]:
        say(line, to_stderr=as_json)
    if as_json:
        typer.echo(json.dumps(asdict(result), default=os.fspath))
    if not finished:
        raise typer.Exit(INTERRUPTED)


def _explanation(error: Exception) -> str | None:
    if isinstance(error, NvsError):
        return str(error)
    if isinstance(error, OSError):
        cause = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
        return f"{cause}. Check the path, permissions and free space, then run the command again."
    if isinstance(error, ModuleNotFoundError):
        return f"This needs the Python module '{error.name}', which is missing. Install nvs with its dependencies."
    return None


def _stop(message: str, as_json: bool, status: int) -> NoReturn:
    say(f"Error: {message}" if status == FAILED else message, to_stderr=True)
    if as_json:
        typer.echo(json.dumps({"error": message}))
    raise typer.Exit(status)
