"""Comparing and ordering the names of people's files."""

import re
import unicodedata


def folded(name: str) -> str:
    """The same for names that some file system takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), folded(name)), name
