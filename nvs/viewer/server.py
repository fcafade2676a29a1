"""This module starts the viser server, and restricts it to whoever holds the random token in its address.

Listening on loopback is not enough: every user of a machine can connect to its ports, read its command lines, and often
read its log files.
"""

import io
import logging
import os
import secrets
import stat
import sys
import threading
import warnings
import webbrowser
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from http import HTTPStatus
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import viser
import websockets.asyncio.server
from websockets.asyncio.server import ServerConnection
from websockets.http11 import Request, Response

from nvs import progress
from nvs.viewer.address import Address

RequestHandler = Callable[[ServerConnection, Request], Response | None]

_TOKEN_BYTES = 16
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))  # Linux's
_STDERR = 2
_ROOT = 0
_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH
_LAST_MESSAGES_SECONDS = 2  # the longest wait for a page to take them
_STARTING = threading.Lock()
# websockets would log each request's path, which holds the token, to the caller's handlers.
_NO_LOG = logging.Logger("nvs.viewer", logging.CRITICAL + 1)


class AccessGuard:
    """This checks each HTTP request, for the page or for its websocket, before viser sees it.

    The token is the first part of the path, because viser's page connects to its own address less the query. The
    ticket is for the command line of a browser that nvs starts: it redirects to the token once, and only for this user.
    If the token goes into a log that others can read, it does not admit the other users of this machine.
    """

    def __init__(self, address: Address) -> None:
        self.token, self.ticket = secrets.token_hex(_TOKEN_BYTES), f"open-{secrets.token_hex(_TOKEN_BYTES)}"
        self._address, self._ticket_is_used = address, False
        self._log_is_shared = _others_can_read_log()
        if self._log_is_shared and not (address.is_private and _SOCKET_TABLES[0].exists()):
            progress.note("Whoever can read this log can open the viewer. To prevent that, start it under `umask 077`.")

    def check(self, serve: RequestHandler, connection: ServerConnection, request: Request) -> Response | None:
        """Return a refusal, a redirect, or what `serve` answers to the request without its token."""
        origin, host = (next(iter(request.headers.get_all(name)), None) for name in ("Origin", "Host"))
        if not self._address.admits(origin, host or ""):
            text = "Only the viewer's own page may connect, as 127.0.0.1 or localhost. Any other name needs --host.\n"
            return connection.respond(HTTPStatus.FORBIDDEN, text)
        first, _, rest = request.path.partition("?")[0].removeprefix("/").partition("/")
        if _is_secret(first, self.token):
            if self._log_is_shared and _is_other_user(connection):
                text = "This viewer's address is in a log that others can read, so it admits only its own user.\n"
                return connection.respond(HTTPStatus.FORBIDDEN, text)
            return serve(connection, replace(request, path=f"/{rest}"))
        if _is_secret(first, self.ticket) and not self._ticket_is_used and _is_own_user(connection):
            self._ticket_is_used = True
            response = connection.respond(HTTPStatus.SEE_OTHER, "")
            response.headers["Location"] = self.token
            return response
        text = "Open the whole address that nvs printed. It ends in a token, which is new each time that it starts.\n"
        return connection.respond(HTTPStatus.FORBIDDEN, text)


def _is_secret(given: str, secret: str) -> bool:
    return given.isascii() and secrets.compare_digest(given, secret)


def _owners(connection: ServerConnection) -> set[int] | None:
    """Return the user ID that owns the other end of the connection, if that is local. It is None except on Linux."""
    tables = [table for table in _SOCKET_TABLES if table.exists()]
    if not tables:
        return None
    ports = [connection.remote_address[1], connection.local_address[1]]
    # A row's columns 1 and 2 are its own end and the other, as hexadecimal ADDRESS:PORT, and column 7 is its owner.
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {int(row[7]) for row in rows if [int(end.partition(":")[2], 16) for end in row[1:3]] == ports}


def _is_own_user(connection: ServerConnection) -> bool:
    """On macOS and Windows, `webbrowser` puts the address on no command line that others can read."""
    return (owners := _owners(connection)) is None or owners == {os.geteuid()}


def _is_other_user(connection: ServerConnection) -> bool:
    """Root does not count: it can read everything anyway, and some port forwarders run as it."""
    return any(owner not in (_ROOT, os.geteuid()) for owner in _owners(connection) or ())


def _others_can_read_log() -> bool:
    """Tell whether stderr, where the token is printed, is a file that others can read, as in most batch jobs."""
    try:
        mode = os.fstat(_STDERR).st_mode
    except OSError:  # stderr may be closed
        return False
    return os.name == "posix" and stat.S_ISREG(mode) and bool(mode & _READ_BY_OTHERS)


class GuardedServer(viser.ViserServer):
    """`url` holds the token. `launch_url` leads there once, and is the one to put on a browser's command line."""

    def __init__(self, address: Address) -> None:
        guard = AccessGuard(address)
        with _guarding_new_server(guard), redirect_stdout(io.StringIO()):  # viser prints a banner, even if not verbose
            super().__init__(address.host, address.port, verbose=False)
        origin = replace(address, port=self.get_port()).url
        self.url, self.launch_url = f"{origin}/{guard.token}", f"{origin}/{guard.ticket}"

    def open_browser(self) -> None:
        # Without a desktop, `webbrowser` would start a text browser and wait for it to end.
        if sys.platform in ("darwin", "win32") or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            # It also waits for a browser that BROWSER names, so it gets a thread.
            thread = threading.Thread(target=webbrowser.open, args=(self.launch_url,), daemon=True)
            thread.start()
            thread.join(0.2)

    def request_share_url(self, verbose: bool = True) -> None:
        """Do nothing. Any visitor could otherwise ask viser for a public tunnel, even with its button hidden."""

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
    """Yield the running server and its URL."""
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
