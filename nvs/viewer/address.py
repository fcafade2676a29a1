"""This module says where the viewer listens, and which pages may connect. It needs no viser."""

import socket
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import urlsplit

from nvs.errors import NvsError

HOST, PORT = "127.0.0.1", 8080

_MAX_PORT = 64_000  # viser tries up to a thousand after it
_LOCAL_NAMES = ("localhost", "127.0.0.1", "::1")


@dataclass(frozen=True)
class Address:
    host: str  # in numbers
    port: int  # the first to try; 0 lets the system choose

    @classmethod
    def checked(cls, host: str, port: int) -> "Address":
        """Try to listen there first, because viser waits for ever on an address that it cannot have."""
        if type(port) is not int or not 0 <= port <= _MAX_PORT:
            raise NvsError(f"--port must be a whole number from 0 to {_MAX_PORT}, not {port!r}.")
        try:
            family, *_, sockaddr = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
            with socket.create_server(sockaddr, family=family) as probe:
                return cls(probe.getsockname()[0], port)
        except (OSError, ValueError) as error:
            raise NvsError(
                f"Cannot listen on --host {host!r}. Give this machine's address, or leave it out."
            ) from error

    @property
    def is_private(self) -> bool:
        return ip_address(self.host).is_loopback

    @property
    def url(self) -> str:
        """It never says "localhost", which can lead to another user's server on the other IP version's loopback."""
        number = ip_address(self.host)
        if number.version == 6:
            return f"http://[{'::1' if number.is_unspecified else number}]:{self.port}"
        return f"http://{HOST if number.is_unspecified else number}:{self.port}"

    def admits(self, origin: str | None, host: str) -> bool:
        """Tell whether a request with these headers comes from the viewer's own page. Only browsers send an origin."""
        # A site can also point its own name at this machine, so that the origin and the host agree.
        if self.is_private and urlsplit(f"//{host}").hostname not in (*_LOCAL_NAMES, self.host):
            return False
        return origin is None or urlsplit(origin).netloc == host
