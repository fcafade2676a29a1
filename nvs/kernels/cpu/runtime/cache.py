"""This module keeps Numba's compiled kernels on disk.

The cache only saves time, so no fault of it may stop a command: a damaged entry is compiled again, and one that cannot
be written is done without.
"""

import hashlib
import inspect
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from nvs import progress
from nvs.geometry import sh

_CHECKSUM_BYTES = hashlib.sha256().digest_size


@cache
def cache_folder() -> Path | None:
    """Return where compiled kernels are kept. It may not exist yet, and is None for a user without a home folder.

    A kernel inlines code from other files, so the folder is named after all the sources.
    """
    here = Path(__file__).parents[2]
    sources = [*here.glob("cpu/**/*.py"), *here.glob("formulas/**/*.py"), *here.glob("*_layout.py")]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sorted(sources), Path(sh.__file__)]))
    try:
        root = os.environ.get("NVS_CACHE_DIR") or Path(
            os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "nvs"
        )
    except RuntimeError:
        return None
    return Path(root, f"kernels-{digest.hexdigest()[:16]}").absolute()


class KernelCache(NullCache):
    """This takes the place of Numba's cache for one function, with one file for each signature.

    Numba's own raises on a truncated file or a full disk, and runs whatever machine code it finds. Here a file begins
    with the SHA-256 of the rest, which also exposes one that another process is still writing.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function
        # Numba freezes the numbers that a module imports, so they count as its source.
        constants = sorted(item for item in function.__globals__.items() if type(item[1]) in (int, float))
        source = Path(inspect.getfile(function)).read_bytes() + repr(constants).encode()
        self._source_digest = hashlib.sha256(source).hexdigest()

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._path(signature, context.codegen())
        try:
            stored = b"" if path is None else path.read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum != hashlib.sha256(content).digest():
            return None
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        path = self._path(signature, compiled.codegen)
        if path is None or compiled.library.has_dynamic_globals:  # such code holds addresses of this process
            return
        content = dumps(compiled._reduce())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(hashlib.sha256(content).digest() + content)
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            _note_not_kept(path.parent.parent, error.strerror)

    def _path(self, signature: Any, codegen: Any) -> Path | None:
        if (folder := cache_folder()) is None:
            return None
        function = self._function
        code = function.__module__, function.__qualname__, self._source_digest, str(signature)
        tools = sys.version, numba.__version__, llvmlite.__version__, codegen.magic_tuple()  # the last names the CPU
        return folder / f"{function.__name__}-{hashlib.sha256(repr((code, tools)).encode()).hexdigest()[:16]}.kernel"


@cache
def _note_not_kept(root: Path, cause: str | None) -> None:
    progress.note(
        f"The compiled kernels cannot be kept in {root} ({cause}), so the next command will compile them again. "
        "Set NVS_CACHE_DIR to a folder that can be written and has room."
    )
