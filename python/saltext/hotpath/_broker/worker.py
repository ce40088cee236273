"""The ``MWorker``'s side: passes each request to Salt's handler, and always replies."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from typing import Any

from saltext.hotpath import _native
from saltext.hotpath._broker import addresses, throttle
from saltext.hotpath._core import compat, pillar_times

log = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.1
_LONG_IDLE_SECONDS = 1

#: Salt's own reply when a handler fails.
_FAILED = "Some exception handling minion payload"


class Worker:
    """Replaces the ``stream`` of Salt's request server, which calls its `send` and `close`."""

    def __init__(self, server: Any, io_loop: Any, pool: str) -> None:
        #: Whether the current request's reply is a pillar without errors.
        #: `_hooks/broker_pillar_reply.py` sets it.
        self.has_rendered_pillar = False
        #: Whether Salt's handlers have logged an error during the current request.
        self._has_failed = False
        self._server = server
        self._loop = getattr(io_loop, "asyncio_loop", io_loop)
        self._is_asyncio = compat.request_server_uses_asyncio(server)
        self._address = addresses.of_workers(server.opts, pool)
        self._link: _native.WorkerLink | None = None
        #: The task or future of the request that is being handled.
        self._handling: object = None
        self._idle_since = time.monotonic()
        self._is_closed = False
        self._throttle = throttle.LogThrottle(self._loop.call_later)
        self._channel: Any = getattr(server.message_handler, "__self__", None)
        #: The configured ``request_server_ttl``, while an extended one replaces it.
        self._configured_ttl: float | None = None
        logging.getLogger("salt.master").addFilter(self._note_error)
        pillar_times.brokered_pid = os.getpid()
        self._connect()

    def send(self, reply: bytes) -> None:
        if self._link is not None:
            try:
                self._link.reply(reply, self.has_rendered_pillar, self._has_failed)
            except OSError:
                self._disconnect()

    def close(self) -> None:
        self._is_closed = True
        self._throttle.log_summary()
        self._disconnect()

    def _note_error(self, record: logging.LogRecord) -> bool:
        """Salt logs a handler's exception and replies as usual, so only the log shows a failure."""
        self._has_failed |= record.levelno >= logging.ERROR
        return True

    def _connect(self) -> None:
        if self._is_closed:
            return
        try:
            self._link = _native.WorkerLink(self._address)
        except OSError:
            self._loop.call_later(_RECONNECT_SECONDS, self._connect)
            return
        self._descriptor = self._link.fileno()
        if self._is_asyncio:
            self._loop.add_reader(self._descriptor, self._read)
        else:
            self._loop.add_handler(self._descriptor, self._read, self._loop.READ)

    def _disconnect(self) -> None:
        if self._link is not None:
            loop = self._loop
            (loop.remove_reader if self._is_asyncio else loop.remove_handler)(self._descriptor)
            self._link = None

    def _reconnect_if_idle(self) -> None:
        if self._link is None and self._handling is None:
            self._loop.call_later(_RECONNECT_SECONDS, self._connect)

    def _read(self, *_: object) -> None:
        if self._link is None:
            return
        try:
            received = self._link.receive()
        except OSError:
            self._disconnect()
            self._reconnect_if_idle()
            return
        except MemoryError as error:
            log.error("A request was answered with an error: %s", error)
            return
        if received is None:
            return
        request, is_signed_in, queued_for = received
        if not is_signed_in:
            self._throttle.start()
        if queued_for:
            self._extend_ttl(queued_for)
        self.has_rendered_pillar = self._has_failed = False
        if time.monotonic() - self._idle_since >= _LONG_IDLE_SECONDS:
            self._catch_up_with_rotation()
        if self._is_asyncio:
            self._handling = self._loop.create_task(self._handle(request))
        else:
            future = self._handling = self._server.handle_message(self, [request])
            future.add_done_callback(self._finish)

    def _catch_up_with_rotation(self) -> None:
        """Drop a shared key that was rotated out while this worker was idle.

        Salt's worker accepts its old key until a request arrives under a newer one. Stock sends
        requests to all workers in turn, so that happens soon. The broker may leave a worker idle
        for days.
        """
        if update := getattr(self._channel, "_update_aes", None):
            update()

    def _extend_ttl(self, seconds: float) -> None:
        """Extend the TTL for one request, so that Salt checks the age that it had on arrival.

        A write thus does not expire in the queue, and a replay gains no time.
        """
        opts = getattr(self._channel, "opts", {})
        if (ttl := opts.get("request_server_ttl") or 0) > 0:
            self._configured_ttl, opts["request_server_ttl"] = ttl, ttl + seconds

    async def _handle(self, request: bytes) -> None:
        try:
            reply = await self._server.handle_message(None, request)
            self.send(self._server.encode_payload(reply))
        except (Exception, asyncio.CancelledError) as error:
            self._fail(error)
        self._become_idle()

    def _finish(self, future: Any) -> None:
        try:
            future.result()
        except Exception as error:
            self._fail(error)
        self._become_idle()

    def _become_idle(self) -> None:
        self._handling = None
        self._idle_since = time.monotonic()
        self._throttle.stop()
        if self._configured_ttl is not None:
            self._channel.opts["request_server_ttl"], self._configured_ttl = (
                self._configured_ttl,
                None,
            )
        self._reconnect_if_idle()

    def _fail(self, error: BaseException) -> None:
        self._throttle.start()
        log.error("A worker failed to handle a request", exc_info=error)
        self.has_rendered_pillar = False
        self.send(self._server.encode_payload(_FAILED))
