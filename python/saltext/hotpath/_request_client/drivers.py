"""Ties a native reactor to an event loop, once for all the clients on that loop."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from saltext.hotpath._core import compat
from saltext.hotpath._native import RequestEnd, RequestLine, RequestReactor

Deliver = Callable[["bytes | RequestEnd"], None]

_POLL_SECONDS = 0.005

#: A driver is kept alive by its loop and its clients.
_drivers: weakref.WeakValueDictionary[tuple[int, int], Driver] = weakref.WeakValueDictionary()
_owners: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def note_owner(loop: Any) -> int:
    """Return the pid of the process in which we first saw `loop`."""
    return _owners.setdefault(loop, os.getpid())


def of(loop: Any) -> Driver:
    """Return this process's driver for `loop`."""
    pid = os.getpid()
    driver = _drivers.get((pid, id(loop)))
    if driver is None:
        if note_owner(loop) != pid:
            driver = _PollingDriver(loop)
        elif compat.runs_on_asyncio():
            driver = Driver(loop)
            loop.add_reader(driver.reactor.fileno(), driver.turn)
        else:
            driver = _TornadoDriver(loop)
        _drivers[pid, id(loop)] = driver
    return driver


class Driver:
    """Hands each outcome to whoever waits for it, on the loop's thread."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self.reactor = RequestReactor()
        self._tickets = itertools.count()
        #: The line is here so that a client dropped in mid-request stays open until the end.
        self._waiting: dict[int, tuple[Deliver, RequestLine]] = {}

    def submit(
        self, line: RequestLine, payload: bytes, timeout: float | None, deliver: Deliver
    ) -> int:
        """Queue a request and return its ticket."""
        ticket = next(self._tickets)
        self._waiting[ticket] = deliver, line
        line.submit(ticket, payload, timeout)
        return ticket

    def cancel(self, ticket: int) -> None:
        """Forget a request, unless it has ended."""
        if waiting := self._waiting.pop(ticket, None):
            waiting[1].cancel(ticket)

    def turn(self, *_: object) -> None:
        for ticket, outcome in self.reactor.turn():
            if waiting := self._waiting.pop(ticket, None):
                waiting[0](outcome)


class _TornadoDriver(Driver):
    """Looks like a file to Tornado 4, which would otherwise close the reactor's descriptor."""

    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        self._descriptor = self.reactor.fileno()
        with compat.tornado("stack_context").NullContext():
            loop.add_handler(self, self.turn, loop.READ)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Let go of a loop that is closing, so that the reactor need not wait for the collector."""
        if self.pid == os.getpid():
            self.loop.remove_handler(self)


class _PollingDriver(Driver):
    """For a loop that came through a fork, as in a job that uses its parent's file client.

    Such a loop shares its epoll instance with the parent, which our descriptor would wake.
    """

    _is_polling = False

    def submit(
        self, line: RequestLine, payload: bytes, timeout: float | None, deliver: Deliver
    ) -> int:
        ticket = super().submit(line, payload, timeout, deliver)
        if not self._is_polling:
            self._poll()
        return ticket

    def _poll(self) -> None:
        self._is_polling = bool(self._waiting)
        if self._is_polling:
            self.loop.call_later(_POLL_SECONDS, self._poll)
            self.turn()
