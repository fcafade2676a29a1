import logging
import os
import stat
import sys
from urllib.parse import urljoin

import pytest
from websockets import InvalidStatus

from nvs.viewer.address import HOST, Address
from nvs.viewer.server import listening
from tests.support.visitor import Visitor, fetch
from tests.viewer.scene import BARE, MODEL


@pytest.fixture
def server():
    with listening(Address.checked(HOST, 0)) as (started, _):
        yield started


def test_the_page_and_its_websocket_need_the_token(server, caplog):
    caplog.set_level(logging.DEBUG)
    origin, token = server.url.rsplit("/", 1)
    assert len(bytes.fromhex(token)) == 16
    for path in ("", "/", "/index.html", f"/{token[:-1]}", f"/{token}0", f"/?{token}", f"/x/{token}", "/%C3%A9"):
        status, _, body = fetch(origin + path)
        assert (status, token in body.decode(), b"whole address" in body) == (403, False, True)
        with pytest.raises(InvalidStatus, match="403"):
            Visitor(origin + path)
    for ending in ("", "/", "?fixedDpr=1"):
        status, headers, _ = fetch(server.url + ending)
        assert (status, headers.get_content_type()) == (200, "text/html")
    assert fetch(server.url, Host="localhost:9000")[0] == 200  # through a forwarded port
    assert not [each for each in caplog.records if token in each.getMessage() and each.name != "websockets.client"]

    with listening(Address.checked(HOST, 0)) as (_, other):
        assert fetch(urljoin(other, token))[0] == 403


def test_the_address_for_a_command_line_leads_to_the_token_once(server):
    assert server.url.rsplit("/", 1)[1] not in server.launch_url
    status, headers, _ = fetch(server.launch_url)
    assert (status, urljoin(server.launch_url, headers["Location"])) == (303, server.url)
    assert fetch(server.launch_url)[0] == 403


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who owns a connection")
def test_another_user_can_neither_use_that_address_nor_use_it_up(server, monkeypatch):
    owner = os.geteuid() + 1
    with monkeypatch.context() as patched:
        patched.setattr(os, "geteuid", lambda: owner)
        assert fetch(server.launch_url)[0] == 403
    assert fetch(server.launch_url)[0] == 303


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says who owns a connection")
@pytest.mark.parametrize(("mode", "status"), [(0o644, 403), (0o600, 200)])
def test_a_token_in_a_readable_log_admits_no_other_user(tmp_path, monkeypatch, mode, status):
    log, other = tmp_path / "train.log", os.geteuid() + 1
    with log.open("w") as file:
        log.chmod(mode)
        monkeypatch.setattr("nvs.viewer.server._STDERR", file.fileno())
        with listening(Address.checked(HOST, 0)) as (_, url):
            assert (fetch(url)[0], stat.S_IMODE(log.stat().st_mode)) == (200, mode)
            monkeypatch.setattr(os, "geteuid", lambda: other)
            monkeypatch.setattr("nvs.viewer.server._ROOT", other)  # the tests may be run by root
            assert fetch(url)[0] == status


def test_another_sites_page_gets_nothing_and_nobody_gets_a_tunnel(visit, monkeypatch):
    tunnels = []
    monkeypatch.setattr("viser._viser.ViserTunnel", lambda *place: tunnels.append(place))
    visitor = visit(BARE, MODEL)
    with pytest.raises(InvalidStatus, match="403"):
        Visitor(visitor.url, origin="http://site.invalid")
    visitor.sharp_picture(lambda: visitor.send("ShareUrlRequest"))
    assert not tunnels


@pytest.mark.parametrize(("host", "name"), [("0.0.0.0", "127.0.0.1"), ("::", "[::1]"), ("192.0.2.7", "192.0.2.7")])
def test_the_address_is_given_in_numbers(host, name):
    assert Address(host, 8080).url == f"http://{name}:8080"


@pytest.mark.parametrize(
    ("listening", "origin", "host", "admitted"),
    [
        ("127.0.0.1", "http://localhost:9000", "localhost:9000", True),  # through ssh
        ("127.0.0.1", "http://localhost:3000", "localhost:8080", False),
        ("127.0.0.1", "null", "127.0.0.1:8080", False),
        ("127.0.0.1", "http://site.invalid:8080", "site.invalid:8080", False),
        ("::1", "http://[::1]:8080", "[::1]:8080", True),
        ("0.0.0.0", "http://desk.invalid:8080", "desk.invalid:8080", True),
        ("0.0.0.0", "http://site.invalid", "desk.invalid:8080", False),
    ],
)
def test_which_pages_are_admitted(listening, origin, host, admitted):
    assert Address(listening, 8080).admits(origin, host) == admitted
