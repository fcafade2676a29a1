"""Comparing and ordering the names of people's files, and making names that every system accepts."""

import re
import unicodedata

_FORBIDDEN = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff<>:"/\\|?*]')
_DEVICE = re.compile(r"^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])(?= *(\.|$))", re.IGNORECASE)


def fold_name(name: str) -> str:
    """The same for names that some file system takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def natural_order(name: str) -> tuple[str, str]:
    """A sort key that puts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), fold_name(name)), name


def portable_name(name: str) -> str:
    """`name`, changed as little as it takes to be one file's or folder's name on Linux, macOS and Windows alike.

    Windows forbids some characters, drops a name's trailing dots and spaces, and opens a device for names such as
    `aux` and `nul.png`. A name is portable if it comes back unchanged.
    """
    name = _FORBIDDEN.sub("_", name)
    name = name.rstrip(". ").ljust(max(len(name), 1), "_")
    return _DEVICE.sub(r"\g<0>_", name)
