"""This module makes SIGINT, SIGTERM and SIGHUP interrupt a command, whatever code is running."""

import _thread
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from nvs.training.interrupts import handling, stop_signals

_RETRY_SECONDS = 0.05


@contextmanager
def reliable_interrupts() -> Iterator[None]:
    """Python drops a KeyboardInterrupt that is raised in a callback from C, after printing its traceback.

    That is where it usually lands while kernels compile. It is raised again a moment later, and an error that the
    abandoned callback causes in the meantime counts as the interrupt.

    Signals that would end the process on the spot act as Ctrl-C, so that it removes its partial files and its children.
    """
    previous_hook, retries = sys.unraisablehook, []

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if issubclass(unraisable.exc_type, KeyboardInterrupt):
            retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
            retries[-1].start()
        else:
            previous_hook(unraisable)

    sys.unraisablehook = hook
    fatal = [number for number in stop_signals() if signal.getsignal(number) == signal.SIG_DFL]
    try:
        with handling(fatal, signal.default_int_handler):
            yield
    except Exception:
        if not retries:
            raise
    finally:
        sys.unraisablehook = previous_hook
        for retry in retries:
            retry.cancel()
    if retries:
        raise KeyboardInterrupt
