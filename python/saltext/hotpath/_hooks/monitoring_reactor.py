"""Records that the master's reactor is listening, which the alert forwarder waits for."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require


def wrap(module: ModuleType) -> None:
    # The reactor builds its ReactWrap just after it has subscribed to the event bus.
    stock = require(module.ReactWrap, "__init__", "self", "opts")

    @functools.wraps(stock)
    def __init__(self: Any, opts: Any) -> None:
        from saltext.hotpath._core import daemon

        if (master := daemon.current) and master.role == "master" and master.folder:
            master.publish("reactor", {"is_listening": True})
        stock(self, opts)

    module.ReactWrap.__init__ = __init__
