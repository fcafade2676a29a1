"""Keeping the viewer to whoever started it: a random token in its address, and the ways of handing that over.

Every user of a machine can connect to its loopback ports, read its command lines, and often read its log files.
"""

import os
import secrets
import stat
from collections.abc import Callable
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
_ROOT = 0
_READ_BY_OTHERS = stat.S_IRGRP | stat.S_IROTH


class AccessGuard:
    """Checks each HTTP request, for the page or for its websocket, before viser sees it.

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
        """A refusal, a redirect, or what `serve` answers to the request without its token."""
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
    """The user ID that owns the other end of the connection, if that is on this machine. None except on Linux."""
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
    """Not root, who can read everything anyway, and as whom some port forwarders run."""
    return any(owner not in (_ROOT, os.geteuid()) for owner in _owners(connection) or ())


def _others_can_read_log() -> bool:
    """Whether stderr, where the token is printed, is such a file, as it is in most batch jobs."""
    try:
        mode = os.fstat(_STDERR).st_mode
    except OSError:  # stderr may be closed
        return False
    return os.name == "posix" and stat.S_ISREG(mode) and bool(mode & _READ_BY_OTHERS)
