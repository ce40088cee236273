"""Connects an event loop to a native `EventLoopDriver`, which all that loop's clients share."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable
from typing import Any

from saltext.hotpath._core import compat
from saltext.hotpath._native import ClientHandle, EventLoopDriver, RequestFailure

Deliver = Callable[["bytes | RequestFailure"], None]

#: Seconds between checks for replies on an event loop that was inherited through a fork.
_POLL_INTERVAL = 0.005

#: Keyed by pid and the loop's id. The loop and its clients are what keep a driver alive.
_drivers: weakref.WeakValueDictionary[tuple[int, int], Driver] = weakref.WeakValueDictionary()
#: The pid of the process that first used each loop. Any other process has inherited the loop.
_owners: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def record_owner(loop: Any) -> int:
    """Record this process as the owner of `loop` unless it has one, and return the owner's pid."""
    return _owners.setdefault(loop, os.getpid())


def for_loop(loop: Any) -> Driver:
    """Return this process's driver for `loop`."""
    pid = os.getpid()
    driver = _drivers.get((pid, id(loop)))
    if driver is None:
        if record_owner(loop) != pid:
            driver = _PollingDriver(loop)
        elif compat.runs_on_asyncio():
            driver = Driver(loop)
            loop.add_reader(driver.native.fileno(), driver.run_once)
        else:
            driver = _TornadoDriver(loop)
        _drivers[pid, id(loop)] = driver
    return driver


class Driver:
    """Delivers the outcome of each request to its caller, on the event loop's thread."""

    def __init__(self, loop: Any) -> None:
        self.loop = loop
        self.pid = os.getpid()
        self.native = EventLoopDriver()
        self._request_ids = itertools.count()
        #: Holding the handle keeps a client that is dropped mid-request open until the request
        #: ends.
        self._pending: dict[int, tuple[Deliver, ClientHandle]] = {}

    def submit(
        self, handle: ClientHandle, payload: bytes, timeout: float | None, deliver: Deliver
    ) -> int:
        """Queue a request and return its id. `deliver` will be called with its outcome."""
        request_id = next(self._request_ids)
        self._pending[request_id] = deliver, handle
        handle.submit(request_id, payload, timeout)
        return request_id

    def cancel(self, request_id: int) -> None:
        """Drop a request without an outcome. Do nothing if it has already ended."""
        if pending := self._pending.pop(request_id, None):
            _, handle = pending
            handle.cancel(request_id)

    def run_once(self, *_tornado_args: object) -> None:
        for request_id, outcome in self.native.run_once():
            if pending := self._pending.pop(request_id, None):
                deliver, _ = pending
                deliver(outcome)


class _TornadoDriver(Driver):
    """A driver that registers itself with Tornado 4 as a file-like object.

    Given a bare descriptor, a closing loop would close it, although the native driver owns it.
    """

    def __init__(self, loop: Any) -> None:
        super().__init__(loop)
        self._descriptor = self.native.fileno()
        with compat.tornado("stack_context").NullContext():
            loop.add_handler(self, self.run_once, loop.READ)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        """Detach from a closing loop, so that the driver is freed without a garbage collection."""
        if self.pid == os.getpid():
            self.loop.remove_handler(self)


class _PollingDriver(Driver):
    """A driver that polls on a timer, for an event loop that was inherited through a fork.

    A job that uses its parent's file client runs such a loop. The loop shares its epoll instance
    with the parent, so registering our descriptor with it would wake the parent.
    """

    _is_polling = False

    def submit(
        self, handle: ClientHandle, payload: bytes, timeout: float | None, deliver: Deliver
    ) -> int:
        request_id = super().submit(handle, payload, timeout, deliver)
        if not self._is_polling:
            self._poll()
        return request_id

    def _poll(self) -> None:
        self._is_polling = bool(self._pending)
        if self._is_polling:
            self.loop.call_later(_POLL_INTERVAL, self._poll)
            self.run_once()
