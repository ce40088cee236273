"""``RemoteFuncs._minion_event``: writes the events of one request to the bus as a batch."""

from __future__ import annotations

import contextlib
import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks import _shape, events_bus


def wrap(module: ModuleType) -> None:
    stock = _shape.require(module.RemoteFuncs, "_minion_event", "self", "load")

    @functools.wraps(stock)
    def _minion_event(self: Any, load: Any) -> Any:
        writer = events_bus.writer_of(self.event)
        with writer.batch() if writer else contextlib.nullcontext():
            return stock(self, load)

    module.RemoteFuncs._minion_event = _minion_event
