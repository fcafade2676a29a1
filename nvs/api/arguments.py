"""Checks of the public functions' arguments. Messages name an argument as the command line does."""

from collections.abc import Collection
from numbers import Integral, Real

from nvs.errors import NvsError

MOST_COUNT = 2**31 - 1


def check_choice(option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise NvsError(f"{option} cannot be {value!r}. Choose one of: {', '.join(choices)}.")


def check_count(option: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= value <= most:
        raise NvsError(f"{option} must be a whole number from {least} to {most}, not {value!r}.")


def check_number(option: str, value: float, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= value <= most:
        raise NvsError(f"{option} must be a number from {least:g} to {most:g}, not {value!r}.")
