"""This module defines the errors that users see, and recognises a lack of memory in the errors of libraries."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

# Only Python, NumPy and torch's GPU allocator have a class for this. The others say it in a general error's text.
_NO_MEMORY = re.compile(
    "|".join(
        [
            r"DefaultCPUAllocator: (can't allocate|not enough) memory",  # torch on the CPU
            r"(CUDA|HIP)\b.{0,12}out of memory|_STATUS_ALLOC_FAILED",  # the driver, Triton and cuBLAS
            r"\(-4:Insufficient memory\)",  # OpenCV
            r"std::bad_alloc|^bad allocation",  # C++
            r"^can't (start new thread|allocate lock)",  # no room for a thread's stack
            r"failed to map segment from shared object|cannot map zero-fill pages",  # no room to load a library
            r"Cannot allocate memory(?! in static TLS)|The paging file is too small",
        ]
    )
)


class NvsError(Exception):
    """The user can put this problem right. The message names the cause and the remedy."""


class RetryableError(NvsError):
    """This problem spoils none of the work done so far, which is kept so that the next try can resume it."""


class OutOfMemory(RetryableError, MemoryError):
    """Memory ran out, whichever library noticed it."""


class MalformedError(Exception):
    """A reader of a byte stream raises this, and the caller that knows the file's name turns it into an NvsError.

    The message continues "Cannot read FILE: ". `remedy` is given if exporting the file again would not mend it.
    """

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether the error, or one that it was raised from, reports a lack of memory."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":  # torch's, without importing it
        return True
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    if not isinstance(error, NvsError) and _NO_MEMORY.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)


@contextmanager
def translate_oom(remedy: str = "use smaller pictures with `nvs process --max-size`") -> Iterator[None]:
    """Raise `OutOfMemory` in place of any error that reports a lack of memory. This also works as a decorator."""
    try:
        yield
    except OutOfMemory:
        raise
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(
            f"Out of memory. Close other programs, raise any limit on memory or threads, or {remedy}."
        ) from error
