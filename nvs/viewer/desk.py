"""Where the visitors' requests wait for the one thread that may touch the model and the project."""

import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any

import viser

from nvs import progress
from nvs.errors import NvsError, is_out_of_memory

NONE = "-"  # the option of a dropdown in which nothing is chosen

_POLL_SECONDS = 1.0
_NOTICE_SECONDS = 15


def plain(text: str) -> str:
    """For labels, options and notices, which the page shows as text. A file name need not be valid Unicode."""
    return text.encode(errors="replace").decode()


def explained(error: Exception) -> str:
    """What to tell the visitors. The traceback of an unexpected error goes to the terminal instead."""
    if is_out_of_memory(error):
        return "Out of memory. Close other programs, or make this window smaller."
    if isinstance(error, NvsError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    for line in "".join(traceback.format_exception(error)).splitlines():
        progress.note(line)
    return "That did not work, because of a bug in nvs. The terminal has the details."


def offer(dropdown: viser.GuiDropdownHandle, options: Iterable[str]) -> None:
    """Set a dropdown's options only if they differ, since a list that is open in the page would be redrawn."""
    if (wanted := tuple(options)) != dropdown.options:
        dropdown.options = wanted


class Desk:
    """A request may be stale by its turn, and a page sends numbers as they are typed, whatever the control's limits.

    So a job checks its value against the present state, and does not rely on a control being disabled or hidden.
    """

    def __init__(self, server: viser.ViserServer) -> None:
        self._server = server
        self._requests: deque[Callable[[], object]] = deque()
        self._chores: deque[Callable[[], None]] = deque()
        self._polls: list[Callable[[], None]] = []
        self._poll_at = 0.0

    def will(
        self, job: Callable[[Any], object], noted: Callable[[Any], Any] = lambda event: event
    ) -> Callable[[Any], Coroutine[None, None, None]]:
        """A callback for viser that queues `job(noted(event))`. A coroutine, since viser runs only those in order.

        `noted` is called at once, to keep what may have changed by the job's turn.
        """

        async def queue(event: Any) -> None:
            if event.client is not None:  # else it is the echo of a value that nvs set
                self._requests.append(partial(job, noted(event)))

        return queue

    def on_choice(self, dropdown: viser.GuiDropdownHandle, job: Callable[[str, Any], None]) -> None:
        """Make the dropdown a menu of actions: queue `job(option, event)`, and go back to NONE at once.

        The page sends nothing when a dropdown's current option is chosen, so none but NONE may stay current.
        """

        def take(event: Any) -> tuple[str, Any]:
            option, event.target.value = event.target.value, NONE
            return option, event

        dropdown.on_update(self.will(lambda chosen: None if chosen[0] == NONE else job(*chosen), take))

    def later(self, chore: Callable[[], None]) -> None:
        """For slow work that must not hold up requests and pictures."""
        self._chores.append(chore)

    def poll(self, check: Callable[[], None]) -> None:
        """Call `check` once a second while a page is open, to follow the files that other programs write."""
        self._polls.append(check)

    def work(self) -> bool:
        """Do the requests that are waiting, or else one chore. False if there was nothing to do."""
        if self.do_requests():
            return True
        if monotonic() >= self._poll_at and self._server.get_clients():
            self._poll_at = monotonic() + _POLL_SECONDS
            for check in self._polls:
                self.attempt(partial(_quietly, check))
        if not self._chores:
            return False
        self.attempt(self._chores.popleft())
        return True

    def do_requests(self) -> bool:
        """False if none was waiting."""
        count = len(self._requests)
        for _ in range(count):
            self.attempt(self._requests.popleft())
        return count > 0

    def attempt(self, job: Callable[[], object]) -> bool:
        """The job's answer; false if it failed, which the visitors are told."""
        try:
            return bool(job())
        except Exception as error:  # whatever a browser sends, it must not end a training run
            self.tell(explained(error), failed=True)
            return False

    def tell(self, text: str, *, failed: bool = False) -> None:
        for client in self._server.get_clients().values():
            client.add_notification(
                "", plain(text), auto_close_seconds=_NOTICE_SECONDS, color="red" if failed else None
            )


def _quietly(check: Callable[[], None]) -> None:
    """Nobody asked for a poll, so a file that cannot be read is reported only when a visitor's request needs it."""
    with suppress(NvsError, OSError):
        check()
