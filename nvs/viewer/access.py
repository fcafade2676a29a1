"""Keeping the viewer to whoever started it: a random token in its address, and the ways of handing that over.

Every user of a machine can connect to its loopback ports, read its command lines, and often read its log files.
"""

import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from pathlib import Path

from websockets.asyncio.server import ServerConnection
from websockets.http11 import Request, Response

from nvs import progress
from nvs.viewer.address import Address

RequestHandler = Callable[[ServerConnection, Request], Response | None]

_TOKEN_BYTES = 16
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))  # Linux's
_STDERR = 2
_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


class AccessGuard:
    """Checks each HTTP request, for the page or for its websocket, before viser sees it.

    The token is the first part of the path, because viser's page connects to its own address less the query. The
    ticket is for the command line of a browser that nvs starts: it redirects to the token once, and only for this user.
    """

    def __init__(self, address: Address) -> None:
        self.token, self.ticket = secrets.token_hex(_TOKEN_BYTES), f"open-{secrets.token_hex(_TOKEN_BYTES)}"
        self._address, self._ticket_is_used = address, False

    def check(self, serve: RequestHandler, connection: ServerConnection, request: Request) -> Response | None:
        """A refusal, a redirect, or what `serve` answers to the request without its token."""
        origin, host = (next(iter(request.headers.get_all(name)), None) for name in ("Origin", "Host"))
        if not self._address.admits(origin, host or ""):
            text = "Only the viewer's own page may connect, as 127.0.0.1 or localhost. Any other name needs --host.\n"
            return connection.respond(HTTPStatus.FORBIDDEN, text)
        first, _, rest = request.path.partition("?")[0].removeprefix("/").partition("/")
        if _is_secret(first, self.token):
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


def _is_own_user(connection: ServerConnection) -> bool:
    """Whether this user owns the other end of the connection.

    Only Linux can tell. On macOS and Windows, `webbrowser` puts the address on no command line that others can read.
    """
    tables = [table for table in _SOCKET_TABLES if table.exists()]
    if not tables:
        return True
    ports = [connection.remote_address[1], connection.local_address[1]]
    # A row's columns 1 and 2 are its own end and the other, as hexadecimal ADDRESS:PORT, and column 7 is its owner.
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    owners = {int(row[7]) for row in rows if [int(end.partition(":")[2], 16) for end in row[1:3]] == ports}
    return owners == {os.geteuid()}


@contextmanager
def private_log() -> Iterator[None]:
    """If stderr is a file that others can read, they cannot during the block, for as long as the token is valid."""
    mode = None
    if os.name == "posix":
        with suppress(OSError):  # stderr may be closed
            status = os.fstat(_STDERR)
            if stat.S_ISREG(status.st_mode) and status.st_mode & _READ_BY_OTHERS:
                mode = stat.S_IMODE(status.st_mode)
    if mode is None:
        yield
        return
    try:
        os.fchmod(_STDERR, mode & ~_READ_BY_OTHERS)
        progress.note("This log will hold the viewer's address, so only you can read it until the viewer ends.")
    except OSError as error:
        progress.note(f"This log cannot be made private ({error.strerror}). Whoever can read it can open the viewer.")
    try:
        yield
    finally:
        with suppress(OSError):
            os.fchmod(_STDERR, mode)
