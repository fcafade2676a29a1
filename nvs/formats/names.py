"""This module compares and sorts file names, and makes names that every operating system accepts."""

import re
import unicodedata

_FORBIDDEN = re.compile(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff<>:"/\\|?*]')
_DEVICE = re.compile(r"^(con|prn|aux|nul|conin\$|conout\$|(com|lpt)[0-9¹²³])(?= *(\.|$))", re.IGNORECASE)


def fold_name(name: str) -> str:
    """Fold case and Unicode form, so that names which some file system treats as one become equal."""
    return unicodedata.normalize("NFC", name).casefold()


def natural_order(name: str) -> tuple[str, str]:
    """Return a sort key that puts 2.jpg before 10.jpg."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), fold_name(name)), name


def portable_name(name: str) -> str:
    """Change `name` as little as it takes to be a valid file or folder name on Linux, macOS and Windows.

    Windows forbids some characters, drops a name's trailing dots and spaces, and opens a device for names such as
    `aux` and `nul.png`. A name is portable if it comes back unchanged.
    """
    name = _FORBIDDEN.sub("_", name)
    name = name.rstrip(". ").ljust(max(len(name), 1), "_")
    return _DEVICE.sub(r"\g<0>_", name)
