"""``salt.transport.zeromq``: checks the stock request client, and ends 3006.6's log flood."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._core import compat
from saltext.hotpath._hooks import _shape, request_client


def wrap(module: ModuleType) -> None:
    _check_request_client(module.RequestClient)
    if not compat.runs_on_asyncio():
        _let_closed_subscribers_unsubscribe(module.PublishClient)


def _check_request_client(stock: type) -> None:
    _shape.require(stock, "send", "self", "load", "timeout")
    _shape.require(stock, "connect", "self")
    _shape.require(stock, "close", "self")
    _shape.require(stock, "get_master_uri", "opts")
    closer = "close_async" if compat.runs_on_asyncio() else "close_future"
    known = {"send", "connect", "close", "get_master_uri", closer}
    # A new public method is one that Salt may call, and our client would not have it.
    for name in dir(stock):
        if not name.startswith("_") and name not in known and callable(getattr(stock, name)):
            raise _shape.UnknownShapeError(f"RequestClient.{name} is new")


def _let_closed_subscribers_unsubscribe(subscriber: Any) -> None:
    """Make ``on_recv(None)`` do nothing on a closed subscriber.

    Each attempt to connect to the master begins by clearing the callback of the previous attempt's
    subscriber. On 3006.6 that raises if the subscriber is closed, so every later attempt fails at
    once and logs a traceback.
    """
    stock = _shape.require(subscriber, "on_recv", "self", "callback")

    @functools.wraps(stock)
    def on_recv(self: Any, callback: object) -> Any:
        is_closed = getattr(self, "_closing", False)
        if callback is None and is_closed and request_client.serves(self.opts):
            return None
        return stock(self, callback)

    subscriber.on_recv = on_recv
