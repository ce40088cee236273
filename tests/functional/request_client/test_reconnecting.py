"""A client reconnects to its master, with back-off."""

import socket
import threading
import time

import pytest
import zmq
from salt.exceptions import SaltReqTimeoutError

from tests.support.ports import free_port
from tests.support.requests import DROP, Peer, connections_to, run_script, send_unanswered
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


def test_a_queued_request_survives_a_restart_of_the_master(loop):
    with Peer(port=free_port()) as peer:
        client = loop.client(peer.uri)
        without_timeout = send_unanswered(loop, peer, client, DROP, timeout=None)
        queued = loop.start(client.send, "queued")
    assert "was lost" in str(loop.finish(without_timeout))
    with Peer(port=peer.port) as peer:
        assert loop.finish(queued) == "queued"
        assert peer.loads == ["queued"]


def test_a_lost_request_stays_pending_until_the_master_is_back(loop):
    with Peer(port=free_port()) as peer:
        client = loop.client(peer.uri)
        lost = send_unanswered(loop, peer, client, DROP, timeout=3600)
    loop.idle(5.5)
    assert not lost.done()
    with Peer(port=peer.port) as peer:
        loop.until(lost.done, "the request to end")
        assert type(loop.finish(lost)) is SaltReqTimeoutError
        assert loop.run(client.send, "retry") == "retry"
        assert peer.loads == ["retry"]


def test_a_master_that_restarts_while_the_loop_is_stopped(loop):
    with Peer(port=free_port()) as peer:
        client = loop.client(peer.uri)
        loop.run(client.send, "before")
    wait_for(lambda: not connections_to(peer.port), "libzmq to notice")
    time.sleep(0.05)
    with Peer(port=peer.port):
        assert loop.run(client.send, "after") == "after"


def test_a_port_on_which_something_else_answered_at_first(loop):
    """After a failed handshake, libzmq itself would never reconnect."""
    with zmq.Context() as context, context.socket(zmq.PUB) as other:
        port = free_port()
        other.bind(f"tcp://127.0.0.1:{port}")
        with other.get_monitor_socket(zmq.EVENT_DISCONNECTED) as monitor:
            client = loop.client(f"tcp://127.0.0.1:{port}")
            future = loop.start(client.send, "load", timeout=30)
            loop.until(lambda: monitor.poll(0), "the handshake to fail")
            other.disable_monitor()
    with Peer(port=port):
        assert loop.finish(future) == "load"


def test_the_client_backs_off_from_a_peer_that_accepts_and_closes(loop):
    times = []

    def accept_and_close_six_times(listener):
        for _ in range(6):
            with listener.accept()[0]:
                times.append(time.monotonic())

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        thread = threading.Thread(target=accept_and_close_six_times, args=(listener,))
        thread.start()
        client = loop.client(f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        future = loop.start(client.send, "load")
        loop.until(lambda: not thread.is_alive(), "six attempts")
    client.close()
    loop.finish(future)
    gaps = [later - sooner for sooner, later in zip(times, times[1:])]
    assert [gap >= 0.05 * 2**n for n, gap in enumerate(gaps)] == [True] * 5


def test_a_process_that_is_out_of_descriptors_recovers(peer):
    script = """
        import contextlib, json, os, resource, sys
        from tests.support.requests import Loop

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        with Loop() as loop:
            client = loop.client(sys.argv[1])
            loop.finish(loop.start(loop.client("not an address").send, 0, timeout=0))
            taken, outcomes = [], []
            with contextlib.suppress(OSError):
                while True:
                    taken.append(os.dup(1))
            for _ in range(15):
                outcomes.append(str(loop.finish(loop.start(client.send, "ok", timeout=0.03))))
                os.close(taken.pop())
            print(json.dumps([outcomes[0], loop.run(client.send, "ok")]))
    """
    assert run_script(script, peer.uri) == ["Message timed out", "ok"]
