"""Salt's request client interface, on asyncio (Salt 3007 and later) and on Tornado 4 (3006)."""

from __future__ import annotations

import asyncio
import logging
import os
from typing import Any

import salt.payload
import salt.transport.base

from saltext.hotpath import config
from saltext.hotpath._core import compat
from saltext.hotpath._native import ClientHandle, RequestFailure
from saltext.hotpath._request_client import drivers, options, outcomes

log = logging.getLogger(__name__)


class Client(salt.transport.base.RequestClient):  # type: ignore[misc]
    """The behaviour that both kinds of event loop share."""

    ttype = "zeromq"
    # The base class warns when a connected client is dropped unclosed. Ours closes itself.
    _connect_called = False

    def __init__(self, opts: config.Opts, io_loop: Any) -> None:
        # Skip the base class's constructor. It records a traceback for that warning, which takes
        # longer than a request.
        self.opts = opts
        self.io_loop = io_loop or compat.tornado("ioloop").IOLoop.current()
        self._closing = False
        self._options = options.Options(opts)
        self.master_uri = self._options.address
        #: One native client for each (pid, event loop) that uses this object. That is nearly always
        #: one.
        self._handles: dict[tuple[int, Any], tuple[drivers.Driver, ClientHandle]] = {}
        drivers.record_owner(getattr(self.io_loop, "asyncio_loop", self.io_loop))
        log.debug("Using the hotpath request client for %s", self.master_uri)

    def close(self) -> None:
        """Disconnect and fail all pending requests. This never blocks, on any thread."""
        self._closing = True
        handles, self._handles = self._handles, {}
        for _, handle in list(handles.values()):
            handle.close()

    def _handle_for(self, loop: Any) -> tuple[drivers.Driver, ClientHandle]:
        """Return the driver and the native client for `loop` in this process, creating them."""
        key = os.getpid(), loop
        entry = self._handles.get(key)
        if entry is None:
            self._drop_handles_of_closed_loops()
            driver = drivers.for_loop(loop)
            entry = self._handles[key] = driver, self._options.open(driver.native)
        # Check this last, because another thread may have closed the client in the meantime.
        if self._closing:
            self.close()
        return entry

    def _drop_handles_of_closed_loops(self) -> None:
        for pid, loop in list(self._handles):
            if isinstance(loop, asyncio.AbstractEventLoop) and loop.is_closed():
                self._handles.pop((pid, loop), None)

    def _timeout(self, timeout: float | None) -> float | None:
        if self.opts.get("detect_mode") is True:
            return 1
        return None if timeout is None else float(timeout)


class AsyncioClient(Client):
    async def connect(self) -> None:
        self._handle_for(asyncio.get_running_loop())[1].connect()

    async def send(self, load: object, timeout: float | None = 60) -> Any:
        """Return the master's reply to `load`."""
        loop = asyncio.get_running_loop()
        driver, handle = self._handle_for(loop)
        future: asyncio.Future[bytes | RequestFailure] = loop.create_future()

        def deliver(outcome: bytes | RequestFailure) -> None:
            if not future.cancelled():
                future.set_result(outcome)

        request_id = driver.submit(
            handle, salt.payload.dumps(load), self._timeout(timeout), deliver
        )
        try:
            outcome = await future
        except BaseException:
            driver.cancel(request_id)
            raise
        return outcomes.reply_or_raise(outcome, self.master_uri)

    async def close_async(self) -> None:
        self.close()


class TornadoClient(Client):
    """Like Tornado 4's coroutines, each method starts at once and reports errors in its future."""

    def __init__(self, opts: config.Opts, io_loop: Any) -> None:
        super().__init__(opts, io_loop)
        self._future = compat.tornado("concurrent").Future

    def connect(self) -> Any:
        self._handle_for(self.io_loop)[1].connect()
        return self._resolved_future()

    def send(self, load: object, timeout: float | None = 60) -> Any:
        """Return a future for the master's reply to `load`."""
        future = self._future()

        def deliver(outcome: bytes | RequestFailure) -> None:
            try:
                reply = outcomes.reply_or_raise(outcome, self.master_uri)
            except outcomes.ClientClosedError as error:
                future.set_exception(error.with_traceback(None))
                future.exception()  # Mark it as retrieved, or Tornado logs it if nobody waits.
            except Exception as error:
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(reply)

        if self._closing:  # The event loop may be closed too, so do not touch it.
            deliver(RequestFailure.Closed)
            return future
        try:
            driver, handle = self._handle_for(self.io_loop)
            driver.submit(handle, salt.payload.dumps(load), self._timeout(timeout), deliver)
        except Exception as error:
            future.set_exception(error)
        return future

    def close_future(self) -> Any:
        self.close()
        return self._resolved_future()

    def _resolved_future(self) -> Any:
        future = self._future()
        future.set_result(None)
        return future
