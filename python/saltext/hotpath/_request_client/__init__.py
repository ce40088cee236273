"""Adapts the native request client to the interface of Salt's ``RequestClient``."""

from __future__ import annotations

from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import compat
from saltext.hotpath._request_client import clients


def create(opts: config.Opts, io_loop: Any) -> clients.Client:
    """Return the client for the kind of event loop that this Salt has."""
    if compat.runs_on_asyncio():
        return clients.AsyncioClient(opts, io_loop)
    return clients.TornadoClient(opts, io_loop)
