"""This module writes files atomically, so that no reader or crash sees half of one, and reads and writes JSON."""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from filelock import BaseFileLock, FileLock

from nvs.errors import NvsError, RetryableError

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(\.\w+)?")
_ABANDONED_SECONDS = 3600  # a temporary file without a lock has no writer if it has not changed for this long
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1, 1, 1, 1)


class ReplaceError(RetryableError):
    """A finished file could not be renamed into place. It is kept at `kept`."""

    def __init__(self, message: str, kept: Path | None = None) -> None:
        super().__init__(message)
        self.kept = kept


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file with the same suffix, which replaces `path` only if the block succeeds.

    Its permissions follow the umask, even if the block's writer chooses others, as safetensors does.
    Raises ReplaceError if `path` stays locked by another program.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(_partial_name() + path.suffix)
    try:
        temporary.touch(exist_ok=False)
        mode = temporary.stat().st_mode
        yield temporary
        if temporary.stat().st_mode != mode:
            temporary.chmod(stat.S_IMODE(mode))
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        try:
            replace_with_retries(temporary, path)
        except PermissionError as error:
            kept = keep_beside(temporary, path, path.suffix)
            raise ReplaceError(
                f"{describe_replace_error(path, error)} The new file is kept as {kept}.", kept
            ) from error
    finally:
        temporary.unlink(missing_ok=True)


def replace_with_retries(finished: Path, path: Path) -> None:
    """Rename over `path`. Windows refuses while any program has it open, so a brief reader is waited for."""
    for seconds in _RETRY_SECONDS:
        with suppress(PermissionError):
            finished.replace(path)
            return
        time.sleep(seconds)
    finished.replace(path)


def describe_replace_error(path: Path, error: OSError) -> str:
    return f"Cannot replace {path}: {error.strerror or error}. If another program has it open, close it."


def keep_beside(finished: Path, path: Path, suffix: str = "") -> Path:
    """Give a file or folder that could not replace `path` a free name beside it, such as model.new-1.safetensors."""
    return finished.rename(free_path(path.parent, f"{path.stem}.new", suffix))


def free_path(folder: Path, stem: str, suffix: str = "") -> Path:
    """Return `folder / STEM-N.SUFFIX` for the lowest N from 1 that names nothing yet."""
    return next(path for number in count(1) if not os.path.lexists(path := folder / f"{stem}-{number}{suffix}"))


def existing_ancestor(path: Path) -> Path:
    """Return `path` if it exists, and otherwise its nearest parent that does."""
    return next(each for each in (path, *path.parents) if each.exists())


def remove_empty(folder: Path, keep: Path) -> None:
    """Remove `folder` and its parents below `keep`, for as long as they are empty."""
    with suppress(OSError):
        while folder != keep:
            folder.rmdir()
            folder = folder.parent


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, and remove it afterwards unless it has been renamed.

    A lock is held beside it, which the system drops if the process is killed. By that, the next use of `parent` tells
    an abandoned folder from one that another process is still filling, and removes it.
    """
    parent.mkdir(parents=True, exist_ok=True)
    remove_abandoned(parent)
    folder = parent / _partial_name()
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        try:
            lock.acquire()
        except (OSError, NotImplementedError):  # some network and FUSE file systems have no locks
            Path(lock.lock_file).unlink(missing_ok=True)
        folder.mkdir()
        yield folder
    finally:
        _remove_staging(folder, lock)


def remove_abandoned(folder: Path) -> None:
    """Remove the temporary files and folders that killed writers left directly in `folder`."""
    for path in sorted(folder.glob(".partial-*")):
        if not _PARTIAL.fullmatch(path.name) or path.is_symlink():
            continue
        with suppress(OSError, NotImplementedError):  # a lock that is held raises Timeout, which is an OSError
            if path.suffix == ".lock":
                _remove_staging(path.with_suffix(""), FileLock(path).acquire(timeout=0).lock)
            elif not path.is_dir() and _is_idle([path]):
                path.unlink()
            elif path.is_dir() and not path.with_suffix(".lock").exists() and _is_idle([path, *path.rglob("*")]):
                shutil.rmtree(path)


def _is_idle(paths: list[Path]) -> bool:
    return all(time.time() - path.lstat().st_mtime > _ABANDONED_SECONDS for path in paths)


def _remove_staging(folder: Path, lock: BaseFileLock) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    lock.release()
    with suppress(OSError):
        Path(lock.lock_file).unlink()


def _partial_name() -> str:
    return f".partial-{secrets.token_hex(6)}"


def build_folder_once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Fill `folder` unless it exists, and return it. It gets its name only when complete, so a retry can trust it."""
    if not folder.exists():
        partial = folder.with_name(f"partial-{folder.name}")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder


def write_json(path: Path, value: Any) -> None:
    """Write JSON atomically. NumPy's numbers and arrays are written as plain ones."""
    text = json.dumps(value, indent=2, allow_nan=False, default=lambda array: array.tolist())
    with atomic_write(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, decoder: type[json.JSONDecoder] | None = None) -> Any:
    """Read JSON in UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return json.loads(path.read_bytes(), cls=decoder)
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise NvsError(f"{path} is not valid JSON: {error}. Correct it, or export it again.") from error
    except RecursionError as error:
        raise NvsError(f"{path} is nested too deeply to be read as JSON. Correct it, or export it again.") from error


def json_array(value: Any, shapes: Collection[tuple[int, ...]], limit: float) -> np.ndarray | None:
    """Convert nested lists to float64. Return None unless they have one of `shapes` and hold numbers below `limit`."""
    with suppress(ValueError):  # NumPy refuses some ragged lists
        cells = np.array(value, object)
        if cells.shape in shapes and all(type(cell) in (int, float) and abs(cell) < limit for cell in cells.flat):
            return cells.astype(np.float64)
    return None


def file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def real_path(path: Path) -> Path:
    """Follow the links in `path`. Unlike Path.resolve, this treats a loop of links alike in every Python version."""
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise NvsError(f"{path} leads into a loop of symbolic links. Remove the link, or correct it.") from error
    return Path(os.path.realpath(path))
