"""Making Ctrl-C count wherever it lands."""

import _thread
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_RETRY_SECONDS = 0.05


@contextmanager
def reliable_interrupts() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that is raised in a callback from C, after printing its traceback.

    While kernels compile, that is where it usually lands. Such a one is raised again a moment later, and an error that
    the abandoned callback causes in the meantime counts as the interrupt.
    """
    theirs, retries = sys.unraisablehook, []

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
            retries[-1].start()
        else:
            theirs(unraisable)

    sys.unraisablehook = hook
    try:
        yield
    except Exception:
        if not retries:
            raise
    finally:
        sys.unraisablehook = theirs
        for retry in retries:
            retry.cancel()
    if retries:
        raise KeyboardInterrupt
