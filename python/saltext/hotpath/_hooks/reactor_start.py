"""``salt.utils.reactor``: tells the sender of alerts when the master's reactor listens."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require


def wrap(module: ModuleType) -> None:
    # The reactor builds this just after it has subscribed to the bus.
    stock = require(module.ReactWrap, "__init__", "self", "opts")

    @functools.wraps(stock)
    def __init__(self: Any, opts: Any) -> None:
        from saltext.hotpath._core import daemon

        if (own := daemon.current) and own.role == "master" and own.folder:
            own.publish("reactor", {"is_listening": True})
        stock(self, opts)

    module.ReactWrap.__init__ = __init__
