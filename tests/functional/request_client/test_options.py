"""The minion's options reach the connection."""

import ctypes
import os
import socket
import struct
import time

import psutil
import pytest
from salt.exceptions import SaltClientError, SaltReqTimeoutError

from tests.support.ports import free_port
from tests.support.requests import (
    DROP,
    Peer,
    attempt,
    connections_to,
)


def drop_packets(source_port, port):
    """Attach a BPF filter to our listener on `port` that drops packets from `source_port`."""
    load_half_word, skip_unless_equal, keep_bytes, attach_filter = 0x28, 0x15, 0x06, 26
    instructions = [
        (load_half_word, 0, 0, 0),  # The start of the TCP header.
        (skip_unless_equal, 0, 1, source_port),
        (keep_bytes, 0, 0, 0),
        (keep_bytes, 0, 0, 0xFFFF_FFFF),
    ]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    )
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    sockets = psutil.Process().net_connections("tcp")
    (listener,) = [entry for entry in sockets if entry.laddr.port == port]
    with socket.socket(fileno=os.dup(listener.fd)) as sock:
        sock.setsockopt(socket.SOL_SOCKET, attach_filter, program)


def test_ipv6(loop):
    with Peer("[::1]") as peer:
        by_uri = loop.client(peer.uri, source_ip="[::1]")
        by_address = loop.client(None, master_ip="::1", master_port=peer.port)
        assert loop.run(by_uri.send, 1) == loop.run(by_address.send, 1) == 1


@pytest.mark.parametrize("with_uri", [True, False], ids=["master_uri", "master_ip"])
@pytest.mark.parametrize(("ip", "fixed"), [("127.0.0.7", 0), ("127.0.0.7", 1), (None, 1)])
def test_source_address_and_port(loop, peer, with_uri, ip, fixed):
    port = free_port() if fixed else 0
    client = loop.client(
        peer.uri if with_uri else None,
        master_ip="127.0.0.1",
        master_port=peer.port,
        source_ip=ip,
        source_ret_port=port,
    )
    loop.run(client.send, "load")
    (connection,) = connections_to(peer.port)
    assert connection.laddr == (ip or "127.0.0.1", port or connection.laddr.port)


def test_the_masters_port_number_as_the_source_on_another_address(loop, peer):
    client = loop.client(peer.uri, source_ip="127.0.0.7", source_ret_port=peer.port)
    loop.run(client.send, "load")
    assert [connection.laddr.ip for connection in connections_to(peer.port)] == ["127.0.0.7"]


def test_an_unusable_source_address_is_reported(loop, peer, caplog):
    assert loop.run(loop.client(peer.uri, source_ip="[::1]").send, "load") == "load"
    assert "Ignoring the source address '::1'" in caplog.text


def test_a_second_client_falls_back_to_any_source_port(loop, peer):
    port = free_port()
    clients = [loop.client(peer.uri, source_ip="127.0.0.7", source_ret_port=port) for _ in "ab"]
    assert [loop.run(client.send, "load") for client in clients] == ["load", "load"]
    sources = [connection.laddr for connection in connections_to(peer.port)]
    assert [source.ip for source in sources] == ["127.0.0.7", "127.0.0.7"]
    assert port in [source.port for source in sources]


@pytest.mark.parametrize("port", [-1, 70_000])
def test_an_invalid_source_port_is_reported(loop, peer, caplog, port):
    client = loop.client(peer.uri, source_ip="127.0.0.7", source_ret_port=port)
    assert loop.run(client.send, "load") == "load"
    assert f"source_ret_port is {port}" in caplog.text


def test_a_blocked_source_port_falls_back_to_any_port(loop, peer):
    """Stock ignores ``source_ret_port``, so a site's firewall may never have been opened for it."""
    port = free_port()
    drop_packets(port, peer.port)
    client = loop.client(peer.uri, source_ret_port=port)
    assert loop.run(client.send, "load", timeout=30) == "load"


def test_the_masters_own_port_as_the_source_while_it_is_down(loop):
    """On the master's host, such a socket connects to itself (a TCP simultaneous open)."""
    port = free_port()
    client = loop.client(f"tcp://127.0.0.1:{port}", source_ret_port=port)
    assert isinstance(attempt(loop, client, "load", timeout=0.3), SaltReqTimeoutError)
    with Peer(port=port):
        assert loop.run(client.send, "load", timeout=30) == "load"


@pytest.mark.parametrize(
    ("configured", "expected"),
    [
        ((True, 41, 7, 13), (1, 41, 7, 13)),
        (("yes", 41.0, "7", 13.5), (1, 41, 7, 13)),
        ((False, 41, 7, 13), (0,)),
        ((True, 41, 9000, "often"), (1, 41)),
    ],
)
def test_keepalive_reaches_the_kernel(loop, peer, caplog, configured, expected):
    keys = [f"tcp_keepalive{suffix}" for suffix in ("", "_idle", "_cnt", "_intvl")]
    client = loop.client(peer.uri, **dict(zip(keys, configured)))
    loop.run(client.send, "load")
    (connection,) = connections_to(peer.port)
    assert not os.get_inheritable(connection.fd)
    with socket.socket(fileno=os.dup(connection.fd)) as sock:
        tuning = socket.TCP_KEEPIDLE, socket.TCP_KEEPCNT, socket.TCP_KEEPINTVL
        found = [sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)]
        found += [sock.getsockopt(socket.IPPROTO_TCP, option) for option in tuning]
    assert tuple(found[: len(expected)]) == expected
    assert ("tcp_keepalive_intvl is 'often'" in caplog.text) == ("often" in configured)


def test_detect_mode_waits_one_second(loop, peer):
    client = loop.client(peer.uri, detect_mode=True)
    start = time.monotonic()
    assert isinstance(attempt(loop, client, DROP, timeout=None), SaltReqTimeoutError)
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("uri", ["tcp://127.0.0.1", "127.0.0.1:4506", "smoke://signals"])
def test_a_bad_address_is_named(loop, uri):
    error = attempt(loop, loop.client(uri), "load")
    assert type(error) is SaltClientError
    assert uri in str(error)


def test_other_transports_keep_salts_client(loop, peer):
    client = loop.client(peer.uri, transport="tcp", master_ip="127.0.0.1")
    assert type(client).__module__ == "salt.transport.tcp"
    client.close()
