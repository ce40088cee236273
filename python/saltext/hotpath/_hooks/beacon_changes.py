"""``Minion.manage_beacons``: tells the doctor of beacons that change with no restart."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require


def wrap(module: ModuleType) -> None:
    stock = require(module.Minion, "manage_beacons", "self", "tag", "data")

    @functools.wraps(stock)
    def manage_beacons(self: Any, tag: Any, data: Any) -> Any:
        from saltext.hotpath._core import daemon, saved_config

        result = stock(self, tag, data)
        if (own := daemon.current) and own.folder:
            own.publish("beacon-config", {"digest": saved_config.beacons_digest(self.opts)})
        return result

    module.Minion.manage_beacons = manage_beacons
