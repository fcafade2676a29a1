"""Writing files so that a reader, or a crash, never meets half of one."""

import errno
import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock

from nvs.errors import NvsError, RetryableError

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{12}(\.\w+)?")
_ABANDONED_SECONDS = 3600  # a temporary file without a lock has no writer if it has not changed for this long
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1, 1, 1, 1)


class ReplaceError(RetryableError):
    """A finished file could not take its place. It is not lost: it lies at `kept`."""

    def __init__(self, message: str, kept: Path | None = None) -> None:
        super().__init__(message)
        self.kept = kept


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an empty temporary file with the same suffix. It replaces `path` if the block succeeds, and goes otherwise.

    Its permissions follow the umask, even if the block's writer chooses others, as safetensors does.
    Raises NotReplaced if `path` stays locked by another program.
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
            raise ReplaceError(f"{why_not_replaced(path, error)} The new file is kept as {kept}.", kept) from error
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


def why_not_replaced(path: Path, error: OSError) -> str:
    return f"Cannot replace {path}: {error.strerror or error}. If another program has it open, close it."


def keep_beside(finished: Path, path: Path, suffix: str = "") -> Path:
    """Give a file or folder that could not replace `path` a free name beside it, such as model.new-1.safetensors."""
    names = (path.with_name(f"{path.stem}.new-{number}{suffix}") for number in count(1))
    return finished.rename(next(name for name in names if not os.path.lexists(name)))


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
    """`folder`, filled first unless it exists. It gets its name only when complete, so a later try can trust it."""
    if not folder.exists():
        partial = folder.with_name(f"partial-{folder.name}")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        fill(partial)
        partial.rename(folder)
    return folder


def write_json(path: Path, value: Any) -> None:
    """NumPy's numbers and arrays are written as plain ones."""
    text = json.dumps(value, indent=2, allow_nan=False, default=lambda array: array.tolist())
    with atomic_write(path) as temporary:
        temporary.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path, decoder: type[json.JSONDecoder] | None = None) -> Any:
    """The file may be UTF-8, UTF-16 or UTF-32, with or without a byte order mark."""
    try:
        return json.loads(path.read_bytes(), cls=decoder)
    except OSError as error:
        raise NvsError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise NvsError(f"{path} is not valid JSON: {error}. Correct it, or export it again.") from error
    except RecursionError as error:
        raise NvsError(f"{path} is nested too deeply to be read as JSON. Correct it, or export it again.") from error


def file_digest(path: Path) -> str:
    """The SHA-256 of its content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def real_path(path: Path) -> Path:
    """`path` with its links followed. Unlike Path.resolve, it treats a loop of links alike in every Python version."""
    try:
        path.stat()
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise NvsError(f"{path} leads into a loop of symbolic links. Remove the link, or correct it.") from error
    return Path(os.path.realpath(path))
