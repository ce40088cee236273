"""Reads events straight from the socket of a blocking listener, such as the reactor.

Salt starts and stops an event loop for each event that such a listener reads. As in `writer`, any
state but the usual one is left to Salt's read, which also reconnects.
"""

from __future__ import annotations

import functools
import os
import select
import time
import weakref
from typing import Any

#: As much as Tornado reads at once.
_READ_BYTES = 64 * 1024


def attach(subscriber: Any) -> None:
    """Take over ``recv`` of a subscriber, which is a ``SyncWrapper`` of a ``PublishClient``."""
    # A cycle would keep a dropped subscriber connected until the next garbage collection.
    subscriber.recv = functools.partial(_receive, weakref.proxy(subscriber), os.getpid())


def _receive(subscriber: Any, owner: int, timeout: float | None = None) -> Any:
    client = subscriber.obj
    deadline = None if timeout is None else time.monotonic() + timeout
    while owner == os.getpid() and client is not None:
        for frame in client.unpacker:
            return frame[b"body"]
        if (timeout is not None and timeout <= 0) or not _is_idle(client):
            break
        if not _wait_until_readable(client._stream.socket, deadline):
            return None
        try:
            received = client._stream.socket.recv(_READ_BYTES)
        except OSError:
            break
        if not received:
            break
        client.unpacker.feed(received)
    if timeout and deadline and timeout > 0:
        timeout = max(deadline - time.monotonic(), 0)
    return subscriber.__getattr__("recv")(timeout=timeout)


def _is_idle(client: Any) -> bool:
    """Return whether the next bytes of the connection are still in its socket."""
    stream = client._stream
    if client._closing or client._read_task is not None or stream is None:
        return False
    return not (stream.closed() or stream.reading() or stream._read_buffer_size)


def _wait_until_readable(connection: Any, deadline: float | None) -> bool:
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    while deadline is not None and (seconds := deadline - time.monotonic()) > 0:
        # The limit of poll(2) is 24 days.
        if poll.poll(min(seconds, 3600) * 1000):
            return True
    return deadline is None and bool(poll.poll())
