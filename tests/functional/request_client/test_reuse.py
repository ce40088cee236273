"""The idle pool: a new client reuses a closed client's connection, but only when that is safe."""

import os
import time

import pytest

from tests.support.ports import free_port
from tests.support.requests import Loop, Peer, connections_to, send_unanswered
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def send_with_new_client(loop, peer, load="load", **opts):
    """Send one request with a new client, close it, and return the connection's identity."""
    client = loop.client(peer.uri, **opts)
    assert loop.run(client.send, load) == load
    client.close()
    return peer.senders[-1]


def test_the_next_client_reuses_the_connection_on_any_loop(loop, peer):
    # The connection is kept so briefly that a busy machine can miss it, so retry.
    with Loop() as other:
        wait_for(
            lambda: send_with_new_client(loop, peer, 1) == send_with_new_client(other, peer, 2),
            "reuse",
        )


def test_an_idle_connection_is_closed_though_no_loop_runs(peer):
    with Loop() as loop:
        for idle in range(300, 310):
            send_with_new_client(loop, peer, tcp_keepalive_idle=idle)
    assert len(set(peer.senders)) == 10, "clients with different options shared one"
    wait_for(lambda: not connections_to(peer.port), "the connections to close")


def test_no_reuse_with_a_request_in_flight(loop, peer, client):
    future = send_unanswered(loop, peer, client, {"hold": 1})
    client.close()
    assert send_with_new_client(loop, peer) != peer.senders[0]
    loop.finish(future)


def test_no_reuse_after_the_master_disconnected(loop):
    with Peer(port=free_port()) as peer:
        send_with_new_client(loop, peer)
    wait_for(lambda: not connections_to(peer.port), "libzmq to notice")
    with Peer(port=peer.port) as peer:
        send_with_new_client(loop, peer)


def test_no_reuse_after_the_idle_timeout(loop, peer, client):
    time.sleep(0.25)
    client.close()
    assert send_with_new_client(loop, peer) != peer.senders[0]


def test_no_reuse_in_a_forked_child(loop, peer):
    parents_connection = send_with_new_client(loop, peer)
    pid = os.fork()
    if pid == 0:
        try:
            assert not connections_to(peer.port)
            with Loop() as own:
                send_with_new_client(own, peer, "child")
            wait_for(lambda: not connections_to(peer.port), "the child's connection to close")
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    assert peer.senders[-1] != parents_connection
