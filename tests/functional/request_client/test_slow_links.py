"""A request that takes longer to go out than its timeout."""

import select
import socket

from salt.exceptions import SaltReqTimeoutError

from tests.support.git_servers import HOST, Relay
from tests.support.requests import Peer, together

LARGE = "x" * 8_000_000


class Uplink(Relay):
    """Passes on `rate` bytes a second towards the peer. At 0, it stops after the handshake."""

    def pump(self, client, upstream):
        # A larger buffer would take in the whole request, or make room only in rare, big steps.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 * 1024)
        while not self.closed.is_set():
            for ready in select.select([client, upstream], [], [], 0.05)[0]:
                if not (data := ready.recv(65536)):
                    return
                (client if ready is upstream else upstream).sendall(data)
                if len(data) > 1000 and self.rate is not None:
                    self.closed.wait(len(data) / self.rate if self.rate else None)


def send_past_the_timeout(loop, link, timeout):
    """Return the future of a large request, once the one behind it has timed out."""
    client = loop.client(f"tcp://{HOST}:{link.port}")
    loop.run(client.send, "hello")
    large, behind = together(loop, client, (LARGE, timeout), ("behind", timeout))
    assert isinstance(loop.finish(behind), SaltReqTimeoutError)
    return large


def test_it_goes_on_while_it_makes_headway(loop):
    with Peer(answer="stored") as peer, Uplink(peer.port, rate=600_000) as link:
        large = send_past_the_timeout(loop, link, timeout=8)
        assert peer.loads == ["hello"]
        link.rate = None
        assert loop.finish(large) == "stored"
        assert peer.loads == ["hello", LARGE]


def test_it_times_out_when_it_is_stuck(loop):
    with Peer() as peer, Uplink(peer.port, rate=0) as link:
        large = send_past_the_timeout(loop, link, timeout=1)
        assert isinstance(loop.finish(large), SaltReqTimeoutError)
