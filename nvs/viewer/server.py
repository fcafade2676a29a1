"""A viser server that keeps the user's photos to the user's own page."""

import io
import logging
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from time import monotonic, sleep
from typing import Any

import viser
import websockets.asyncio.server

from nvs import progress
from nvs.viewer.access import AccessGuard, RequestHandler
from nvs.viewer.address import Address

_LAST_MESSAGES_SECONDS = 2  # the longest wait for a page to take them
_STARTING = threading.Lock()

# websockets would log each request's path, which holds the token, to the caller's handlers.
_NO_LOG = logging.Logger("nvs.viewer", logging.CRITICAL + 1)


class GuardedServer(viser.ViserServer):
    """`url` holds the token. `launch_url` leads there once, and is the one to put on a browser's command line."""

    def __init__(self, address: Address) -> None:
        guard = AccessGuard(address)
        with _guarding_new_server(guard), redirect_stdout(io.StringIO()):  # viser prints a banner, even if not verbose
            super().__init__(address.host, address.port, verbose=False)
        origin = replace(address, port=self.get_port()).url
        self.url, self.launch_url = f"{origin}/{guard.token}", f"{origin}/{guard.ticket}"

    def request_share_url(self, verbose: bool = True) -> None:
        """Any visitor can ask viser for a public tunnel, whether or not its button is shown."""

    def stop(self) -> None:
        """viser drops the messages that it has not sent yet, and the last of them says why the viewer has ended."""
        deadline = monotonic() + _LAST_MESSAGES_SECONDS
        for client in self.get_clients().values():
            unsent = client._websock_connection.get_message_buffer()
            while unsent.message_from_id and not unsent.done and monotonic() < deadline:
                sleep(0.01)
        with redirect_stdout(io.StringIO()):
            super().stop()


@contextmanager
def listening(address: Address) -> Iterator[tuple[GuardedServer, str]]:
    """The server, and its URL."""
    if not address.is_private:
        progress.note(
            "Other machines can open the viewer, with this machine's name in its address. Nothing is encrypted."
        )
    server = GuardedServer(address)
    try:
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        server.gui.main_panel.dock_right()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Queued .* on a closed connection")  # a page closed meanwhile
            yield server, server.url
    finally:
        server.stop()


@contextmanager
def _guarding_new_server(guard: AccessGuard) -> Iterator[None]:
    """Put the guard in front of the websockets server that viser starts during the block.

    viser has no setting for access control, and listens as soon as it is made, so its call to `serve` is wrapped.
    """
    guarded = []

    def serve_guarded(*arguments: Any, process_request: RequestHandler, **options: Any) -> Any:
        guarded.append(True)
        return serve(*arguments, process_request=partial(guard.check, process_request), logger=_NO_LOG, **options)

    module: Any = websockets.asyncio.server
    with _STARTING:
        serve, module.serve = module.serve, serve_guarded
        try:
            yield
        finally:
            module.serve = serve
    if not guarded:
        raise RuntimeError("This version of viser starts its server in a way that nvs cannot guard.")
