"""This module keeps a failing stdout or stderr from ending a command's work.

A reader may leave (`2>&1 | head`), a terminal may hang up, and the disk that holds a log may fill up.
"""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

from nvs_cli.outcome import FAILED
from nvs_cli.text import say

_READER_LEFT = (errno.EPIPE, errno.EINVAL)  # Windows reports the second for a closed pipe


class _Lossy(io.RawIOBase):
    """This drops the bytes that the stream refuses, and remembers why."""

    def __init__(self, raw: Any) -> None:
        self._raw = raw
        self.error: OSError | None = None

    def write(self, data: Any) -> int | None:
        try:
            return self._raw.write(data)
        except OSError as error:
            self.error = error
            return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._raw.fileno()

    def isatty(self) -> bool:
        return self._raw.isatty()


@contextmanager
def unbreakable_streams() -> Iterator[None]:
    """Replace both streams for the rest of the process. A result that could not be stored is an error at the end."""
    sys.stdout, output = _lossy(sys.stdout)
    sys.stderr, _ = _lossy(sys.stderr)
    try:
        yield
    except SystemExit as ending:
        sys.stdout.flush()
        if output is None or output.error is None or output.error.errno in _READER_LEFT or ending.code:
            raise
        cause = output.error.strerror
        say(f"Error: Cannot write to standard output: {cause}. The command's other work is done.", to_stderr=True)
        sys.exit(FAILED)


def _lossy(stream: TextIO | None) -> tuple[TextIO, _Lossy | None]:
    if stream is None:  # it was closed at the start; otherwise the next file to be opened would get its descriptor
        stream = open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115, PTH123
        os.set_inheritable(stream.fileno(), True)
        return stream, None
    if not any(stream is original for original in (sys.__stdout__, sys.__stderr__)):  # a caller has redirected it
        return stream, None
    raw = _Lossy(getattr(stream.buffer, "raw", stream.buffer))
    # Characters that the encoding lacks, as in a file's name, are spelt as escapes.
    return io.TextIOWrapper(io.BufferedWriter(raw), stream.encoding, "backslashreplace", line_buffering=True), raw
