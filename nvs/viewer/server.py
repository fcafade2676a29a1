"""A viser server that keeps the user's photos to this machine's own page."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import replace

import viser
from viser.infra import WebsockClientConnection
from websockets import ConnectionClosed

from nvs import progress
from nvs.viewer.address import Address

_POLICY_VIOLATION = 1008


class _Server(viser.ViserServer):
    def request_share_url(self, verbose: bool = True) -> None:
        """Any visitor can ask viser for a public tunnel, whether or not its button is shown."""


@contextmanager
def listening(address: Address) -> Iterator[tuple[viser.ViserServer, str]]:
    """The server, and its URL."""
    if not address.is_private:
        progress.note("Anyone who can reach this port can see the photos, change the crop box and save paths.")
    with redirect_stdout(io.StringIO()):  # viser prints a banner, even when it is not verbose
        server = _Server(address.host, address.port, verbose=False)
    try:
        _refuse_other_pages(server, address)
        server.gui.configure_theme(dark_mode=True, show_logo=False, show_share_button=False)
        server.gui.main_panel.dock_right()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Queued .* on a closed connection")  # a page closed as it was drawn for
            yield server, replace(address, port=server.get_port()).url
    finally:
        with redirect_stdout(io.StringIO()):
            server.stop()


def _refuse_other_pages(server: viser.ViserServer, address: Address) -> None:
    """A browser lets any site open a websocket to this machine, and viser has no setting to check who does."""
    sockets = server._websock_server

    async def check(client: WebsockClientConnection) -> None:
        connection = sockets._live_connections[client.client_id]
        assert connection.request is not None
        headers = connection.request.headers
        if not address.admits(headers.get("Origin"), headers.get("Host", "")):
            await connection.close(_POLICY_VIOLATION, "Only the viewer's own page may connect.")
            with suppress(ConnectionClosed):
                async for _ in connection:  # what it has sent already would still be acted on
                    pass

    sockets.on_client_connect(check)  # awaited before anything is sent or read
