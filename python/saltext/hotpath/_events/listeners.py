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

_INT = struct.Struct("i")
#: ``struct ucred`` of unix(7): the pid, the user and the group.
_CREDENTIALS = struct.Struct("iII")


class Monitor:
    """Keeps `Flow` and the status up to date.

    `streams` returns the publisher's Tornado stream to each listener. A listener that has been
    behind for `ignore_after` seconds no longer slows the writers down.
    """

    def __init__(
        self, flow: Flow, streams: Callable[[], Iterable[Any]], io_loop: Any, ignore_after: float
    ) -> None:
        self._flow = flow
        self._streams = streams
        self._io_loop = io_loop
        self._ignore_after = ignore_after
        self._published = 0
        #: For each stream whose listener is behind, the monotonic time since when.
        self._behind: dict[Any, float] = {}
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
        self._behind = {stream: self._behind.get(stream, now) for stream in behind}
        heeded = [since for since in self._behind.values() if now - since < self._ignore_after]
        self._flow.set_behind_since(min(heeded, default=math.inf))
        if heeded and not self._is_check_due:
            self._is_check_due = True
            self._io_loop.call_later(_CHECK_INTERVAL, self._check_again)

    def _check_again(self) -> None:
        self._is_check_due = False
        self._check()
        self._report_soon()

    def _report_soon(self) -> None:
        if not self._is_report_due:
            self._is_report_due = True
            self._io_loop.call_later(_REPORT_DELAY, self._report)

    def _report(self) -> None:
        self._is_report_due = False
        self._check()
        epoch = time.time() - time.monotonic()
        slowest = sorted(self._behind.items(), key=lambda item: item[1])[:_MAX_REPORTED]
        status = {
            "published": self._published,
            "written_directly": int(self._flow.written_directly.total()),
            "wait_seconds": self._flow.wait_seconds.total(),
            "listeners": len(list(self._streams())),
            "slow_listeners": [
                {"pid": _pid_of(stream.socket), "since": epoch + since} for stream, since in slowest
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
