"""Salt's request client interface, for each of its two kinds of event loop."""

from __future__ import annotations

import asyncio
import logging
import os
from typing import Any

import salt.payload
import salt.transport.base

from saltext.hotpath import config
from saltext.hotpath._core import compat
from saltext.hotpath._native import RequestEnd, RequestLine
from saltext.hotpath._request_client import drivers, options, outcomes

log = logging.getLogger(__name__)


class Client(salt.transport.base.RequestClient):  # type: ignore[misc]
    """What does not depend on the kind of loop."""

    ttype = "zeromq"
    # The base class warns of a client that is dropped unclosed. Ours closes itself.
    _connect_called = False

    def __init__(self, opts: config.Opts, io_loop: Any) -> None:
        # The base class would spend longer than a request takes on a traceback for that warning.
        self.opts = opts
        self.io_loop = io_loop or compat.tornado("ioloop").IOLoop.current()
        self._closing = False
        self._options = options.Options(opts)
        self.master_uri = self._options.address
        #: One line for each process and loop that uses this client: nearly always one in all.
        self._lines: dict[tuple[int, Any], tuple[drivers.Driver, RequestLine]] = {}
        drivers.note_owner(getattr(self.io_loop, "asyncio_loop", self.io_loop))
        log.debug("Using the hotpath request client for %s", self.master_uri)

    def close(self) -> None:
        """Hang up and fail the requests that wait. This returns at once, on any thread."""
        self._closing = True
        lines, self._lines = self._lines, {}
        for _, line in list(lines.values()):
            line.close()

    def _line(self, loop: Any) -> tuple[drivers.Driver, RequestLine]:
        key = os.getpid(), loop
        found = self._lines.get(key)
        if found is None:
            self._drop_lines_of_closed_loops()
            driver = drivers.of(loop)
            found = self._lines[key] = driver, self._options.open(driver.reactor)
        # Checked last, because another thread may have closed the client just now.
        if self._closing:
            self.close()
        return found

    def _drop_lines_of_closed_loops(self) -> None:
        for pid, loop in list(self._lines):
            if isinstance(loop, asyncio.AbstractEventLoop) and loop.is_closed():
                self._lines.pop((pid, loop), None)

    def _timeout(self, timeout: float | None) -> float | None:
        if self.opts.get("detect_mode") is True:
            return 1
        return None if timeout is None else float(timeout)


class AsyncioClient(Client):
    async def connect(self) -> None:
        self._line(asyncio.get_running_loop())[1].connect()

    async def send(self, load: object, timeout: float | None = 60) -> Any:
        """Return the master's reply to `load`."""
        loop = asyncio.get_running_loop()
        driver, line = self._line(loop)
        ended: asyncio.Future[bytes | RequestEnd] = loop.create_future()

        def deliver(outcome: bytes | RequestEnd) -> None:
            if not ended.cancelled():
                ended.set_result(outcome)

        ticket = driver.submit(line, salt.payload.dumps(load), self._timeout(timeout), deliver)
        try:
            outcome = await ended
        except BaseException:
            driver.cancel(ticket)
            raise
        return outcomes.settle(outcome, self.master_uri)

    async def close_async(self) -> None:
        self.close()


class TornadoClient(Client):
    """As with Tornado 4's coroutines, each method starts at once and puts errors in its future."""

    def __init__(self, opts: config.Opts, io_loop: Any) -> None:
        super().__init__(opts, io_loop)
        self._future = compat.tornado("concurrent").Future

    def connect(self) -> Any:
        self._line(self.io_loop)[1].connect()
        return self._done()

    def send(self, load: object, timeout: float | None = 60) -> Any:
        """Return a future for the master's reply to `load`."""
        future = self._future()

        def deliver(outcome: bytes | RequestEnd) -> None:
            try:
                reply = outcomes.settle(outcome, self.master_uri)
            except outcomes.ClientClosedError as error:
                future.set_exception(error.with_traceback(None))
                future.exception()  # Or Tornado logs it, if nobody waits any more.
            except Exception as error:
                future.set_exception(error.with_traceback(None))
            else:
                future.set_result(reply)

        if self._closing:  # Its loop may be closed too.
            deliver(RequestEnd.Closed)
            return future
        try:
            driver, line = self._line(self.io_loop)
            driver.submit(line, salt.payload.dumps(load), self._timeout(timeout), deliver)
        except Exception as error:
            future.set_exception(error)
        return future

    def close_future(self) -> Any:
        self.close()
        return self._done()

    def _done(self) -> Any:
        future = self._future()
        future.set_result(None)
        return future
