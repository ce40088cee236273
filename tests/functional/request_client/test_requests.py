"""Each request ends once, with its own reply or with an error."""

import resource
import signal
import time

import pytest
from salt.exceptions import SaltDeserializationError, SaltReqTimeoutError

from saltext.hotpath import _native
from tests.support.ports import free_port
from tests.support.requests import (
    DROP,
    IS_3006_6,
    Loop,
    Peer,
    attempt,
    channel_to,
    connections_to,
    send_together,
    send_until_answered,
)
from tests.support.waiting import wait_for


@pytest.mark.parametrize(
    "load", [None, "", {"a": [1, b"\xff", "é"]}, b"\xff" * 3_000_000], ids=lambda x: type(x)
)
def test_a_load_makes_the_round_trip(loop, client, load):
    assert loop.run(client.send, load) == load


def test_requests_keep_their_order_and_get_their_own_replies(loop, peer, client):
    loads = list(range(300))
    assert loop.run(lambda: loop.gen.multi([client.send(load) for load in loads])) == loads
    assert peer.loads == loads
    assert len(set(peer.senders)) == 1


def test_more_clients_than_one_context_holds(loop, peer):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 4096)), hard))
    clients = [loop.client(peer.uri) for _ in range(400)]
    sends = loop.run(lambda: loop.gen.multi([c.send(n) for n, c in enumerate(clients)]))
    assert sends == list(range(400))


def test_a_lost_reply_fails_only_its_request(loop, peer, client):
    before = _native.request_counters()
    lost = loop.start(client.send, DROP, timeout=0.2)
    following = loop.start(client.send, "next")
    assert type(loop.finish(lost)) is SaltReqTimeoutError
    assert loop.finish(following) == "next"
    counted = {name: n - before[name] for name, n in _native.request_counters().items()}
    assert counted == {"requests": 2, "replies": 1, "timeouts": 1, "reconnects": 1}


def test_a_lost_reply_wedges_stock_3006_6(loop, peer):
    stock = loop.client(peer.uri, hotpath=False)
    send_until_answered(loop, stock, "hello")
    assert isinstance(attempt(loop, stock, DROP, timeout=0.5), SaltReqTimeoutError)
    if IS_3006_6:
        assert isinstance(attempt(loop, stock, "next", timeout=1), SaltReqTimeoutError)
        assert "next" not in peer.loads
    else:
        send_until_answered(loop, stock, "next")
    stock.close()
    loop.idle(0.05)  # Let the stock client's coroutines finish.


def test_a_late_reply_reaches_no_other_request(loop, peer, client):
    for number in range(5):
        late = attempt(loop, client, {"hold": number}, timeout=0.05)
        assert isinstance(late, SaltReqTimeoutError)
        assert loop.run(client.send, number) == number
    assert any(isinstance(load, dict) for load in peer.loads), "no reply was late"


def test_a_reply_that_arrived_while_the_loop_was_busy_is_not_a_timeout(loop, peer, client):
    future = loop.start(client.send, "in time", timeout=1)
    wait_for(lambda: peer.loads, "the request to arrive")
    with Loop() as other:  # The peer answers in order.
        other.run(other.client(peer.uri).send, "later")
    time.sleep(1.1)
    assert loop.finish(future) == "in time"


def test_a_request_that_expires_in_the_queue_is_not_sent(loop, peer, client):
    futures = send_together(loop, client, (DROP, 0.5), ("expired", 0.01), ("live", 60))
    _, expired, live = map(loop.finish, futures)
    assert isinstance(expired, SaltReqTimeoutError)
    assert live == "live"
    assert "expired" not in peer.loads


@pytest.mark.parametrize("timeout", [0, -1])
def test_a_request_with_a_zero_or_negative_timeout_is_not_sent(loop, peer, client, timeout):
    assert isinstance(attempt(loop, client, "expired", timeout), SaltReqTimeoutError)
    loop.run(client.send, "live", timeout=float("inf"))
    assert peer.loads == ["live"]


@pytest.mark.parametrize("hotpath", [True, False], ids=["hotpath", "stock"])
def test_a_request_that_expires_while_the_master_is_down(loop, hotpath):
    port = free_port()
    client = loop.client(f"tcp://127.0.0.1:{port}", hotpath=hotpath)
    assert isinstance(attempt(loop, client, "expired", timeout=0.1), SaltReqTimeoutError)
    # Newer stock clients check for a timeout every 0.3 seconds, and then need several iterations of
    # the loop to disconnect.
    for _ in range(14):
        loop.idle(0.05)
    with Peer(port=port) as peer:
        send_until_answered(loop, client, "live")
        assert ("expired" in peer.loads) == (IS_3006_6 and not hotpath)
    client.close()
    loop.idle(0.05)


def test_a_request_that_expires_while_the_loop_is_stopped_is_not_sent(loop):
    port = free_port()
    client = loop.client(f"tcp://127.0.0.1:{port}")
    expired = loop.start(client.send, "expired", timeout=0.05)
    time.sleep(0.1)
    with Peer(port=port) as peer:
        assert isinstance(loop.finish(expired), SaltReqTimeoutError)
        loop.run(client.send, "live")
        assert peer.loads == ["live"]


def test_a_bad_load_or_reply_fails_only_its_request(loop, client):
    assert isinstance(attempt(loop, client, object()), TypeError)
    assert isinstance(attempt(loop, client, {"frames": ["c1"]}), SaltDeserializationError)
    assert loop.run(client.send, {"frames": ["01", "02", "03"]}) == 1
    assert loop.run(client.send, "next") == "next"


def test_a_cancelled_request_is_not_sent_and_blocks_no_other(loop, peer, client):
    timeouts = (None, None) if loop.asyncio else (0.5, 0.01)
    held, queued = send_together(loop, client, *zip([{"hold": 1}, "queued"], timeouts))
    if loop.asyncio:
        loop.until(lambda: peer.loads, "the first request")
        queued.cancel()
        held.cancel()
    else:  # Tornado 4's futures cannot be cancelled.
        loop.finish(queued)
        loop.finish(held)
    assert loop.run(client.send, "next") == "next"
    assert "queued" not in peer.loads


def test_a_full_backlog_is_reported_and_drains(loop, peer, caplog):
    client = loop.client(peer.uri, hotpath_request_backlog_mb=1)
    big = "x" * 600_000
    loop.run(client.send, "hello")
    futures = send_together(loop, client, ("in flight", 60), (big, 60), (big, 60))
    _, fits, refused = map(loop.finish, futures)
    assert isinstance(refused, SaltReqTimeoutError)
    assert "hotpath_request_backlog_mb" in str(refused)
    assert "hotpath_request_backlog_mb" in caplog.text
    assert fits == loop.run(client.send, big) == big


def test_signals_lose_no_request(loop, client):
    # Never restore the handler: the last signal may be delivered late, and its default action
    # kills.
    signal.signal(signal.SIGPROF, lambda *_: None)
    signal.setitimer(signal.ITIMER_PROF, 0.0001, 0.0001)
    try:
        loads = list(range(1000))
        assert loop.run(lambda: loop.gen.multi([client.send(n) for n in loads])) == loads
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def test_through_a_sync_wrapper(peer):
    with channel_to(peer) as channel:
        assert channel.send({"n": 1})["load"]["n"] == 1

        async def from_a_running_loop():
            return channel.send({"n": 2})

        with Loop() as outer:
            assert outer.run(from_a_running_loop)["load"]["n"] == 2
        assert "hotpath" in type(channel.transport).__module__
    wait_for(lambda: not connections_to(peer.port), "the connection to close")
