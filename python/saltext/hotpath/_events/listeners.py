"""Watches, in the bus's publisher, whether each listener keeps up. It changes nothing there."""

from __future__ import annotations

import contextlib
import fcntl
import math
import socket
import struct
import termios
import time
from collections.abc import Callable, Iterable
from typing import Any

from saltext.hotpath._core import daemon
from saltext.hotpath._events.flow import Flow

_EVENTS_BETWEEN_CHECKS = 16
#: In seconds: between checks while a listener is behind, and from an event to the status file.
_CHECK_INTERVAL, _REPORT_DELAY = 0.01, 1.0
#: A socket may buffer megabytes, as TCP's do. Its listener is behind long before that is full.
_MAX_UNREAD_BYTES = 256 * 1024
_MAX_REPORTED = 10
#: In seconds. A listener that has read nothing for this long is left for Salt to drop.
_STUCK_AFTER = 10

_INT = struct.Struct("i")
#: ``struct ucred`` of unix(7): the pid, the user and the group.
_CREDENTIALS = struct.Struct("iII")


class _Lag:
    """One listener that is behind. The times are monotonic."""

    def __init__(self, stream: Any, now: float) -> None:
        self.since = self._read_at = now
        self._stream = stream
        self._bytes_read = stream._total_write_done_index

    def is_at_risk(self, now: float, max_events: float) -> bool:
        """Return whether the listener still reads, and is halfway to one of Salt's limits."""
        stream = self._stream
        if self._bytes_read != stream._total_write_done_index:
            self._bytes_read, self._read_at = stream._total_write_done_index, now
        by_events = len(stream._write_futures) / max_events
        unsent_bytes = stream._total_write_index - self._bytes_read
        by_bytes = unsent_bytes / (stream.max_write_buffer_size or math.inf)
        return bool(max(by_events, by_bytes) >= 0.5) and now - self._read_at < _STUCK_AFTER


class Monitor:
    """Keeps `Flow` and the status up to date.

    `streams` returns the publisher's Tornado stream to each listener. Salt drops a listener that is
    `max_events` behind. One that has been behind for `ignore_after` seconds no longer slows the
    writers down.
    """

    def __init__(
        self,
        flow: Flow,
        streams: Callable[[], Iterable[Any]],
        io_loop: Any,
        *,
        max_events: float = math.inf,
        ignore_after: float = math.inf,
    ) -> None:
        self._flow = flow
        self._streams = streams
        self._io_loop = io_loop
        self._max_events = max_events
        self._ignore_after = ignore_after
        self._published = 0
        #: The listeners that are behind, by their stream.
        self._behind: dict[Any, _Lag] = {}
        self._is_check_due = self._is_report_due = False

    def on_event(self, event: bytes) -> None:
        if self._published % _EVENTS_BETWEEN_CHECKS == 0:
            self._check()
        self._published += 1
        self._flow.confirm(event)
        self._report_soon()

    def _check(self) -> None:
        now = time.monotonic()
        behind = filter(_is_behind, self._streams())
        self._behind = {stream: self._behind.get(stream) or _Lag(stream, now) for stream in behind}
        heeded = [lag for lag in self._behind.values() if now - lag.since < self._ignore_after]
        at_risk = [lag for lag in heeded if lag.is_at_risk(now, self._max_events)]
        since = min((lag.since for lag in heeded), default=math.inf)
        self._flow.report(since, is_at_risk=bool(at_risk))
        if heeded and not self._is_check_due:
            self._is_check_due = True
            self._io_loop.call_later(_CHECK_INTERVAL, self._check_again)

    def _check_again(self) -> None:
        self._is_check_due = False
        before = self._behind.keys()
        self._check()
        if self._behind.keys() != before:
            self._report_soon()

    def _report_soon(self) -> None:
        if not self._is_report_due:
            self._is_report_due = True
            self._io_loop.call_later(_REPORT_DELAY, self._report)

    def _report(self) -> None:
        self._is_report_due = False
        self._check()
        epoch = time.time() - time.monotonic()
        slowest = sorted(self._behind.items(), key=lambda item: item[1].since)[:_MAX_REPORTED]
        status = {
            "published": self._published,
            "written_directly": int(self._flow.written_directly.total()),
            "wait_seconds": self._flow.wait_seconds.total(),
            "listeners": len(list(self._streams())),
            "slow_listeners": [
                {"pid": _pid_of(stream.socket), "since": epoch + lag.since}
                for stream, lag in slowest
            ],
        }
        if daemon.current:
            daemon.current.publish("events", status)


def _is_behind(stream: Any) -> bool:
    if stream.closed():
        return False
    return stream.writing() or _unread_bytes(stream.socket) > _MAX_UNREAD_BYTES


def _unread_bytes(connection: socket.socket) -> int:
    with contextlib.suppress(OSError):
        # For a socket, this request is SIOCOUTQ.
        return int(_INT.unpack(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(_INT.size)))[0])
    return 0


def _pid_of(connection: socket.socket) -> int | None:
    """Return the process at the other end. Only a Unix socket tells."""
    with contextlib.suppress(OSError):
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        return int(_CREDENTIALS.unpack(peer)[0]) or None
    return None
