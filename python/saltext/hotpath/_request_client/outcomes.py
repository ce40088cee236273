"""Turns the end of a request into what Salt's callers expect."""

from __future__ import annotations

import logging
from typing import Any

import salt.payload
from salt.exceptions import SaltClientError, SaltReqTimeoutError

from saltext.hotpath._core import log_once
from saltext.hotpath._native import RequestEnd

log = logging.getLogger(__name__)


class ClientClosedError(SaltReqTimeoutError, SaltClientError):  # type: ignore[misc]
    """The client was closed. Some of Salt's callers handle only one of these bases."""


def settle(outcome: bytes | RequestEnd, address: str) -> Any:
    """Return the decoded reply, or raise why there is none."""
    if isinstance(outcome, bytes):
        reply = salt.payload.loads(outcome)
        if type(reply) is dict and reply.get("refused_by") == "hotpath":
            # Some of Salt's callers swallow the error.
            log.error("A request to %s failed: %.300r", address, reply.get("error"))
            raise SaltClientError(str(reply.get("error")))
        return reply
    if outcome == RequestEnd.Closed:
        raise ClientClosedError(f"The request client for {address} is closed")
    if outcome == RequestEnd.Disconnected:
        raise SaltReqTimeoutError(f"The connection to {address} was lost before the reply came")
    if outcome == RequestEnd.BadAddress:
        raise SaltClientError(f"{address!r} is not an address that ZeroMQ can connect to")
    if outcome == RequestEnd.OutOfMemory:
        raise MemoryError(f"No memory is left to copy a request to {address}, or its reply")
    if outcome == RequestEnd.BacklogFull:
        message = f"More than hotpath_request_backlog_mb of requests are waiting for {address}"
        log_once.warning(f"{message}. Further ones fail until there is room.")
        raise SaltReqTimeoutError(message)
    raise SaltReqTimeoutError("Message timed out")
