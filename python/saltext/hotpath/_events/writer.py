"""Writes events straight to the socket of Salt's connection to the bus.

Salt builds each event, and connects, reconnects and closes. Only its write is replaced, for which
it starts a thread or two and runs an event loop in each. Whenever the connection or the bus is in
any state but the usual one, Salt's write runs after all, and so fails or waits as in stock.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import weakref
from collections.abc import Coroutine, Iterator
from typing import Any

import salt.transport.frame

from saltext.hotpath._core import compat
from saltext.hotpath._events.flow import Flow

#: The events of a batch that go in one write. Each worker can put a listener this far behind
#: before it notices.
EVENTS_IN_A_WRITE = 64
#: In seconds: how long one batch may wait for listeners in all, and one write for the publisher.
MAX_WAIT = 1
#: In seconds for each event: about what a direct write saves. A batch may spend that on waiting for
#: a listener that has just fallen behind, so the worker is busy for no longer than on stock.
_SAVED = 0.0005
#: In seconds for each event: how long a write waits for a listener that Salt may soon drop.
#: That is several times what Salt's write takes, so a listener that nearly keeps up with it gains.
WAIT_AT_RISK = 0.004


class _Batch:
    """The events of one request that are not written yet, and how long they may still wait."""

    def __init__(self) -> None:
        self.events: list[bytes] = []
        #: The keyword arguments of Salt's write, which are the same for each event.
        self.options: dict[str, Any] = {}
        self.wait_left: float = MAX_WAIT
        self.seconds_saved = 0.0
        self.is_publisher_stalled = False

    def wait_for_listeners(self, flow: Flow, count: int) -> None:
        """Wait, if a listener needs it, before `count` events are written."""
        self.seconds_saved += count * _SAVED
        waited = flow.wait_out_brief_lag(min(self.seconds_saved, self.wait_left))
        self.seconds_saved -= waited
        self.wait_left -= waited
        self.wait_left -= flow.wait_out_risk(min(count * WAIT_AT_RISK, self.wait_left))


class Writer:
    """The direct writes of one ``SaltEvent``, which Salt's code calls its bus."""

    def __init__(self, bus: Any, flow: Flow) -> None:
        # A cycle would keep a dropped bus connected until the next garbage collection.
        self._bus = weakref.proxy(bus)
        self._flow = flow
        self._method = compat.event_pusher_method()
        self._batch: _Batch | None = None
        #: The process that made the connection. A child leaves an inherited one to Salt.
        self._owner = 0
        #: Keeps another thread's frame out of one that takes several system calls.
        self._lock = threading.RLock()

    @classmethod
    def of(cls, bus: Any, flow: Flow) -> Writer:
        if "_hotpath_writer" not in vars(bus):
            bus._hotpath_writer = cls(bus, flow)
        writer: Writer = bus._hotpath_writer
        return writer

    def attach(self) -> None:
        """Take over the write of the pusher, Salt's connection, which the bus has just made."""
        self._owner, self._lock = os.getpid(), threading.RLock()
        if self._bus._run_io_loop_sync:
            setattr(self._bus.pusher, self._method, self._write)
        elif compat.runs_on_asyncio():  # Salt 3006 needs no thread for a bus on an event loop.
            setattr(self._bus.pusher, self._method, self._write_async)

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Gather the events that are fired in the block. All are written by the time it ends."""
        batch = self._batch = _Batch()
        try:
            yield
        finally:
            self._batch = None
            try:
                self._flush(batch)
            except Exception:
                self._bus.close_pull()  # As Salt does when a write fails within its own call.
                raise

    def _write(self, event: bytes, **options: Any) -> None:
        if batch := self._batch:
            batch.events.append(event)
            batch.options = options
            if len(batch.events) == EVENTS_IN_A_WRITE:
                self._flush(batch)
        elif not self._write_directly(self._bus.pusher, [event], options):
            self._write_as_salt([event], options)

    def _write_async(self, event: bytes, **options: Any) -> Coroutine[Any, Any, None]:
        pusher = self._bus.pusher  # The bus may be gone by the time that its loop runs the write.

        async def write() -> None:
            if not self._write_directly(pusher, [event], options):
                await getattr(type(pusher), self._method)(pusher, event, **options)

        return write()

    def _flush(self, batch: _Batch) -> None:
        events, batch.events = batch.events, []
        if events and (batch.is_publisher_stalled or not self._write_paced(events, batch)):
            self._write_as_salt(events, batch.options)

    def _write_paced(self, events: list[bytes], batch: _Batch) -> bool:
        if len(events) == 1:
            return self._write_directly(self._bus.pusher, events, batch.options)
        batch.wait_for_listeners(self._flow, len(events))
        self._flow.expect(events[-1])
        if not self._write_directly(self._bus.pusher, events, batch.options):
            return False
        # The minion's next request may go to another worker, whose events would overtake these.
        batch.is_publisher_stalled = not self._flow.wait_for_publisher(events[-1], MAX_WAIT)
        return True

    def _write_as_salt(self, events: list[bytes], options: dict[str, Any]) -> None:
        for event in events:
            self._bus.pusher.__getattr__(self._method)(event, **options)

    def _write_directly(self, pusher: Any, events: list[bytes], options: dict[str, Any]) -> bool:
        """Return False if the events are left to Salt's write."""
        if not self._flow.is_clear() or self._owner != os.getpid():
            return False
        stream = compat.event_pusher_stream(pusher)
        if stream is None or stream.closed() or stream.writing():
            return False
        frames = [salt.transport.frame.frame_msg_ipc(event, raw_body=True) for event in events]
        limit = stream.max_write_buffer_size
        if limit is not None and max(map(len, frames)) > limit:
            return False
        with self._lock:
            is_sent = _send(stream.socket, b"".join(frames), options.get("timeout"))
        if is_sent:
            self._flow.written_directly.add(len(events))
        return is_sent


def _send(connection: socket.socket, data: bytes, timeout: float | None) -> bool:
    """Send all of `data`. Return False if the socket takes none of it, or if it is broken."""
    try:
        sent = connection.send(data)
    except OSError:
        return False
    if sent == len(data):
        return True
    try:
        connection.settimeout(timeout)
        connection.sendall(memoryview(data)[sent:])
    except BaseException as error:
        # Nothing may follow half a frame.
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)
        if isinstance(error, ConnectionError):
            return False
        raise
    finally:
        connection.setblocking(False)
    return True
