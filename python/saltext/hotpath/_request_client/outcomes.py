"""Converts a request's outcome into the reply or the exception that Salt's callers expect."""

from __future__ import annotations

import logging
from typing import Any

import salt.payload
from salt.exceptions import SaltClientError, SaltReqTimeoutError

from saltext.hotpath._core import log_once
from saltext.hotpath._native import RequestFailure

log = logging.getLogger(__name__)


class ClientClosedError(SaltReqTimeoutError, SaltClientError):  # type: ignore[misc]
    """The client was closed. It has two bases because some of Salt's callers catch only one."""


def reply_or_raise(outcome: bytes | RequestFailure, address: str) -> Any:
    """Return the decoded reply, or raise the exception for the request's failure."""
    if isinstance(outcome, bytes):
        reply = salt.payload.loads(outcome)
        if type(reply) is dict and reply.get("refused_by") == "hotpath":
            # Our broker refused the request. Log that, since some of Salt's callers swallow errors.
            log.error("A request to %s failed: %.300r", address, reply.get("error"))
            raise SaltClientError(str(reply.get("error")))
        return reply
    if outcome == RequestFailure.Closed:
        raise ClientClosedError(f"The request client for {address} is closed")
    if outcome == RequestFailure.Disconnected:
        raise SaltReqTimeoutError(f"The connection to {address} was lost before the reply came")
    if outcome == RequestFailure.BadAddress:
        raise SaltClientError(f"{address!r} is not an address that ZeroMQ can connect to")
    if outcome == RequestFailure.OutOfMemory:
        raise MemoryError(f"No memory is left to copy a request to {address}, or its reply")
    if outcome == RequestFailure.BacklogFull:
        message = f"More than hotpath_request_backlog_mb of requests are waiting for {address}"
        log_once.warning(f"{message}. New requests fail until the backlog shrinks.")
        raise SaltReqTimeoutError(message)
    raise SaltReqTimeoutError("Message timed out")
