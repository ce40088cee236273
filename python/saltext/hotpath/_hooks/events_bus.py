"""``SaltEvent``: gives each connection to the master's event bus a direct writer or reader."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath import _events
from saltext.hotpath._core import compat
from saltext.hotpath._hooks import _shape

if TYPE_CHECKING:
    from saltext.hotpath._events.writer import Writer


def wrap(module: ModuleType) -> None:
    stock_pull = _shape.require(module.SaltEvent, "connect_pull", "self", "timeout")
    stock_pub = _shape.require(module.SaltEvent, "connect_pub", "self", "timeout")

    @functools.wraps(stock_pull)
    def connect_pull(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_connected = self.cpush
        is_connected = stock_pull(self, *args, **kwargs)
        if is_connected and not was_connected and (writer := writer_of(self)):
            writer.attach()
        return is_connected

    @functools.wraps(stock_pub)
    def connect_pub(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_connected = self.cpub
        is_connected = stock_pub(self, *args, **kwargs)
        is_new = is_connected and not was_connected
        if is_new and _is_served(self) and compat.can_read_events_directly(self):
            from saltext.hotpath._events import reader

            reader.attach(self.subscriber)
        return is_connected

    module.SaltEvent.connect_pull, module.SaltEvent.connect_pub = connect_pull, connect_pub


def _is_served(bus: Any) -> bool:
    return _events.current is not None and bus.node == "master"


def writer_of(bus: Any) -> Writer | None:
    """Return the writer of a ``SaltEvent``, or None if Salt writes all of its events."""
    # With that option, Salt writes from several threads, and through other connections.
    if not (_events.current and _is_served(bus)) or bus.opts.get("master_async_mworker"):
        return None
    from saltext.hotpath._events.writer import Writer

    return Writer.of(bus, _events.current)
