"""Keeps a masterless minion from cloning each gitfs remote again at each start.

From Salt 3008.7 on, the minion first syncs its grains with a temporary ``cachedir``. This hook
tells the provider the real one.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._git import scope
from saltext.hotpath._hooks._shape import require


def wrap(minion: ModuleType) -> None:
    if not hasattr(minion, "_sync_grains"):
        return
    stock = require(minion, "_sync_grains", "opts")

    @functools.wraps(stock)
    def _sync_grains(opts: Any) -> Any:
        with scope.setting(scope.real_cachedir, opts.get("cachedir")):
            return stock(opts)

    vars(minion)["_sync_grains"] = _sync_grains
