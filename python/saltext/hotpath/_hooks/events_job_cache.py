"""``salt.utils.job.store_job``: gives it a cheap way to learn whether a job is in the cache."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath import _events
from saltext.hotpath._core import parts
from saltext.hotpath._hooks import _shape


def wrap(module: ModuleType) -> None:
    stock = _shape.require(module, "store_job", "opts", "load", "event", "mminion")

    @functools.wraps(stock)
    def store_job(opts: Any, load: Any, event: Any = None, mminion: Any = None) -> Any:
        if mminion is not None and parts.is_on(_events.PART, opts):
            from saltext.hotpath._events.job_cache import MasterMinionView

            mminion = MasterMinionView(mminion, opts)
        return stock(opts, load, event, mminion)

    vars(module)["store_job"] = store_job
