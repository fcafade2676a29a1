"""Deferring Ctrl-C, SIGTERM and SIGHUP to the end of a step. The command line imports this, so it loads no torch."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


def stop_signals() -> list[int]:
    """Return the signals that ask a program to stop, except a hang-up that is ignored, as under nohup."""
    hang_ups = [getattr(signal, name) for name in ("SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    return [signal.SIGINT, signal.SIGTERM, *(each for each in hang_ups if signal.getsignal(each) != signal.SIG_IGN)]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[..., object]) -> Iterator[None]:
    """Give those signals to `handler` inside the block. Only the main thread can, so in others this does nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, restored in previous.items():
            signal.signal(number, restored)


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Inside the block, the stop signals only set the event, so that no step or save is cut short."""
    requested = threading.Event()
    with handling(stop_signals(), lambda *_: requested.set()):
        yield requested
