"""This module makes Triton's cache of compiled kernels survive damaged files and a folder that cannot be written."""

import hashlib
import json
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from triton.runtime.cache import FileCacheManager


class CheckedCache(FileCacheManager):
    """This keeps the SHA-256 of each file beside it, and treats a file that does not match as missing.

    Triton can load a kernel only from a file, so where its own folder fails, a temporary one takes over.
    """

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        try:
            super().__init__(key, override, dump)
        except OSError:
            self._move_to_temporary_folder()

    def get_file(self, filename: str) -> str | None:
        path = Path(self.cache_dir, filename)
        return str(path) if _is_intact(path) else None

    def get_group(self, filename: str) -> dict[str, str] | None:
        """Return the paths of one kernel's files by their names, if all are intact."""
        listing = self.get_file(f"__grp__{filename}")
        if listing is None:
            return None
        paths = json.loads(Path(listing).read_text())["child_paths"]
        return paths if all(_is_intact(Path(path)) for path in paths.values()) else None

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        try:
            return self._put_with_checksum(data, filename)
        except OSError:
            self._move_to_temporary_folder()
            return self._put_with_checksum(data, filename)

    def _put_with_checksum(self, data: object, filename: str) -> str:
        path = super().put(data, filename)
        super().put(_checksum(Path(path)), f"{filename}.sha256")
        return path

    def _move_to_temporary_folder(self) -> None:
        folder = Path(_temporary_root().name, self.key)
        folder.mkdir(exist_ok=True)
        self.cache_dir, self.lock_path = str(folder), str(folder / "lock")


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _is_intact(path: Path) -> bool:
    with suppress(OSError):
        return _checksum(path) == Path(f"{path}.sha256").read_bytes()
    return False


@cache
def _temporary_root() -> tempfile.TemporaryDirectory[str]:
    """It is removed when the process ends."""
    return tempfile.TemporaryDirectory(prefix="nvs-triton-", ignore_cleanup_errors=True)
