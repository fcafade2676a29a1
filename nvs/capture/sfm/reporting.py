"""Progress goes to stdout, one JSON list [title, fraction, detail] a line."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def report(title: str, fraction: float | None, detail: str = "") -> None:
    os.write(1, json.dumps([title, fraction, detail]).encode() + b"\n")


def batches(title: str, items: Sequence[Item], size: int) -> Iterator[Sequence[Item]]:
    """pycolmap reports nothing while it extracts or matches, so it gets the work in portions."""
    for start in range(0, len(items), size):
        report(title, start / len(items), f"{start}/{len(items)}")
        yield items[start : start + size]
    report(title, 1.0, f"{len(items)}/{len(items)}")
