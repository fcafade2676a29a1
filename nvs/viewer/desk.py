"""Where the visitors' requests wait for the one thread that may touch the model and the project."""

from collections import deque
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import viser

from nvs.errors import NvsError

NONE = "-"  # the option of a dropdown in which nothing is chosen


def plain(text: str) -> str:
    """For labels, options and notices, which the page shows as text. A file name need not be valid Unicode."""
    return text.encode(errors="replace").decode()


class Desk:
    def __init__(self, server: viser.ViserServer) -> None:
        self._server = server
        self._requests: deque[Callable[[], None]] = deque()
        self._chores: deque[Callable[[], None]] = deque()

    def will(
        self, job: Callable[[Any], None], noted: Callable[[Any], Any] = lambda event: event
    ) -> Callable[[Any], Coroutine[None, None, None]]:
        """A callback for viser that queues `job(noted(event))`. A coroutine, since viser runs only those in order.

        `noted` is called at once, to keep what may have changed by the job's turn.
        """

        async def queue(event: Any) -> None:
            if event.client is not None:  # else it is the echo of a value that nvs set
                self._requests.append(partial(job, noted(event)))

        return queue

    def later(self, chore: Callable[[], None]) -> None:
        """For slow work that must not hold up requests and pictures."""
        self._chores.append(chore)

    def work(self) -> bool:
        """Do the requests that are waiting, or else one chore. False if there was nothing to do."""
        queue, count = (self._requests, len(self._requests)) if self._requests else (self._chores, 1)
        if not queue:
            return False
        for _ in range(count):
            self.attempt(queue.popleft())
        return True

    def attempt(self, job: Callable[[], bool | None]) -> bool:
        """The job's answer; false if it failed, which the visitors are told."""
        try:
            return bool(job())
        except Exception as error:  # whatever a browser sends, it must not end a training run
            self.tell(str(error) if isinstance(error, NvsError) else f"That did not work: {error}", failed=True)
            return False

    def tell(self, text: str, *, failed: bool = False) -> None:
        for client in self._server.get_clients().values():
            client.add_notification("", plain(text), auto_close_seconds=15, color="red" if failed else None)
