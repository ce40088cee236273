"""A request that takes longer than its timeout to send."""

import select
import socket

import pytest
from salt.exceptions import SaltReqTimeoutError

from tests.support.git_servers import HOST, Relay
from tests.support.requests import Peer, send_together

pytestmark = pytest.mark.oldest_and_newest

LARGE = "x" * 8_000_000


class ThrottledRelay(Relay):
    """Forwards `rate` bytes a second to the peer. At a rate of 0, it stalls after the handshake."""

    def pump(self, client, upstream):
        # A larger buffer would absorb the whole request, or open its window only in rare, big
        # steps.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        while not self.closed.is_set():
            for ready in select.select([client, upstream], [], [], 0.05)[0]:
                if not (data := ready.recv(65536)):
                    return
                (client if ready is upstream else upstream).sendall(data)
                if len(data) > 1000 and self.rate is not None:
                    self.closed.wait(len(data) / self.rate if self.rate else None)


def send_past_the_timeout(loop, relay, timeout):
    """Return the future of a large request, once the one behind it has timed out."""
    client = loop.client(f"tcp://{HOST}:{relay.port}")
    loop.run(client.send, "hello")
    large, behind = send_together(loop, client, (LARGE, timeout), ("behind", timeout))
    assert isinstance(loop.finish(behind), SaltReqTimeoutError)
    return large


def test_a_request_gets_more_time_while_sending_makes_progress(loop):
    with Peer(answer="stored") as peer, ThrottledRelay(peer.port, rate=600_000) as relay:
        large = send_past_the_timeout(loop, relay, timeout=8)
        assert peer.loads == ["hello"]
        relay.rate = None
        assert loop.finish(large) == "stored"
        assert peer.loads == ["hello", LARGE]


def test_a_request_times_out_when_sending_stalls(loop):
    with Peer() as peer, ThrottledRelay(peer.port, rate=0) as relay:
        large = send_past_the_timeout(loop, relay, timeout=1)
        assert isinstance(loop.finish(large), SaltReqTimeoutError)
