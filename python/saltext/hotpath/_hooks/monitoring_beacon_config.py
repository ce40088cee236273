"""Records a minion's beacon config after each ``beacons.*`` job, in ``Minion.manage_beacons``.

Such a job changes the beacons without a restart. The doctor needs to know, so that it does not
report ``restart_awaited`` after ``beacons.save``.
"""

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
        if (minion := daemon.current) and minion.folder:
            minion.publish("beacon-config", {"digest": saved_config.beacons_digest(self.opts)})
        return result

    module.Minion.manage_beacons = manage_beacons
