"""Closing a client returns at once, and fails its pending requests."""

import gc
import threading

import pytest
from salt.exceptions import SaltClientError, SaltReqTimeoutError

from saltext.hotpath._request_client.outcomes import ClientClosedError
from tests.support.logs import warnings_of
from tests.support.requests import (
    CLIENT_LOGGERS,
    DROP,
    attempt,
    connections_to,
    send_unanswered,
)
from tests.support.waiting import wait_for


@pytest.mark.parametrize("thread", ["the loop's", "another", "any, with the loop stopped"])
def test_close_fails_pending_requests_and_logs_nothing(loop, peer, client, caplog, thread):
    pending = [send_unanswered(loop, peer, client, DROP, None), loop.start(client.send, "queued")]
    if thread == "the loop's":
        loop.run(client.close)
    elif thread == "another":
        threading.Timer(0.05, client.close).start()
    else:
        client.close()
    for error in [*map(loop.finish, pending), attempt(loop, client, "too late")]:
        assert isinstance(error, ClientClosedError)
        assert isinstance(error, SaltReqTimeoutError)
        assert isinstance(error, SaltClientError)
    wait_for(lambda: not connections_to(peer.port), "the connection to close")
    gc.collect()
    assert peer.loads == [DROP]
    assert warnings_of(caplog, *CLIENT_LOGGERS) == []


def test_close_does_not_wait_for_a_busy_loop(loop, peer, client):
    future = send_unanswered(loop, peer, client, DROP)

    def close_from_a_thread():
        thread = threading.Thread(target=client.close)
        thread.start()
        # Stock would block for 6 seconds or more. Waiting in short steps means that a stall of this
        # whole process uses up only one step.
        for _ in range(40):
            thread.join(0.1)
        assert not thread.is_alive()

    loop.run(close_from_a_thread)
    assert isinstance(loop.finish(future), ClientClosedError)


def test_a_close_that_races_with_sends_ends_each_of_them(loop, peer):
    for delay in range(30):
        client = loop.client(peer.uri)
        closer = threading.Timer(delay / 10_000, client.close)
        closer.start()
        futures = [loop.start(client.send, n, timeout=None) for n in range(10)]
        for n, outcome in enumerate(map(loop.finish, futures)):
            assert outcome == n or isinstance(outcome, ClientClosedError)
        closer.join()


def test_the_awaitable_close_fails_pending_requests(loop, peer, client):
    future = send_unanswered(loop, peer, client, DROP)
    loop.run(client.close_async if loop.asyncio else client.close_future)
    assert isinstance(loop.finish(future), ClientClosedError)


def test_a_client_dropped_in_mid_request_finishes_it(loop, peer):
    assert loop.run(lambda: loop.client(peer.uri).send("load")) == "load"
    wait_for(lambda: not connections_to(peer.port), "the connection to close")
