"""A child neither keeps nor disturbs its parent's connections."""

import gc
import os
import signal

import pytest

from tests.support.logs import warnings_of
from tests.support.requests import (
    CLIENT_LOGGERS,
    Loop,
    channel_to,
    connections_to,
    run_script,
    send_unanswered,
)

pytestmark = pytest.mark.oldest_and_newest


def in_child(check):
    """Fork, and return a function that waits for the child and says whether `check` passed."""
    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(100)
            os._exit(0 if check() else 1)
        finally:
            os._exit(2)
    return lambda: os.waitpid(pid, 0)[1] == 0


def test_a_child_holds_none_of_our_descriptors(peer):
    script = """
        import json, os, sys
        from tests.support.requests import Loop, descriptors

        with Loop() as loop:
            before = sorted(descriptors())
            client = loop.client(sys.argv[1])
            loop.run(client.send, "load")
            if os.fork() == 0:
                print(json.dumps([before, sorted(descriptors())]), flush=True)
                os._exit(0)
            os.wait()
            assert len(descriptors()) > len(before) + 5
    """
    before, in_the_child = run_script(script, peer.uri)
    assert in_the_child == before


def test_a_child_holds_no_connection_that_was_being_opened(loop, peer):
    """libzmq connects on its own thread, so these forks happen in the middle of connecting."""
    for _ in range(20):
        clients = [loop.client(peer.uri) for _ in range(5)]
        loop.run(lambda clients=clients: loop.gen.multi([c.connect() for c in clients]))
        assert in_child(lambda: not connections_to(peer.port))()


@pytest.mark.parametrize("action", ["close", "drop"])
def test_a_child_does_not_harm_a_request_in_flight(loop, peer, action):
    clients = [loop.client(peer.uri)]
    future = send_unanswered(loop, peer, clients[0], {"hold": 1})

    def release_the_inherited_client():
        if action == "close":
            clients[0].close()
        clients.clear()
        gc.collect()
        with Loop() as own:
            return own.run(own.client(peer.uri).send, "child") == "child"

    assert in_child(release_the_inherited_client)()
    assert loop.finish(future) == {"hold": 1}


def test_parent_and_children_use_one_channel_at_once(peer, caplog):
    with channel_to(peer) as channel:

        def exchange_requests():
            loads = [{"pid": os.getpid(), "n": n} for n in range(20)]
            replies = [channel.send(dict(load), tries=1)["load"] for load in loads]
            return all(load.items() <= reply.items() for load, reply in zip(loads, replies))

        assert exchange_requests()
        children = [in_child(exchange_requests) for _ in range(2)]
        assert exchange_requests()
        assert [succeeded() for succeeded in children] == [True, True]
        assert exchange_requests()
    assert len(set(peer.senders)) == 3
    assert warnings_of(caplog, *CLIENT_LOGGERS) == []
