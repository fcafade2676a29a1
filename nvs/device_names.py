"""This module reads the value of `--device`. It needs no torch, which `nvs process` does not load."""

import re

from nvs.errors import NvsError


def gpu_index(name: str) -> int | None:
    """Return N for cuda:N, and None for auto, cpu and cuda. Any other name is refused."""
    parts = re.fullmatch(r"auto|cpu|cuda(?::([0-9]{1,4}))?", str(name))
    if parts is None:
        raise NvsError(f"There is no device called {name!r}. Choose auto, cpu, cuda or cuda:N.")
    return None if parts[1] is None else int(parts[1])
