"""``Master.start``: turns the ``events`` part on for the processes that the master will fork."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath import _events
from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _shape


def wrap(module: ModuleType) -> None:
    stock = _shape.require(module.Master, "start", "self")

    @functools.wraps(stock)
    def start(self: Any) -> Any:
        if parts.is_on(_events.PART, self.opts):
            parts.seam_checker.import_seams(_events.PART)
            if parts.can_run(_events.PART, self.opts):
                from saltext.hotpath._events.flow import Flow

                _events.current = Flow()
        return stock(self)

    module.Master.start = start
