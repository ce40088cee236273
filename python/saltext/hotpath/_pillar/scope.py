"""Tells the part's hooks whether they are running within a pillar compile that the part serves.

Loaders, templates and merges have other users in the same process, who get stock's code. Salt's
loader passes context variables on to the functions that it calls.
"""

from __future__ import annotations

from contextvars import ContextVar

from saltext.hotpath import config
from saltext.hotpath._core import parts

PART = "pillar"

active: ContextVar[bool] = ContextVar("pillar_active", default=False)
is_active = active.get


def serves(opts: config.Opts) -> bool:
    """Return whether the part serves a compile with `opts`.

    A masterless minion compiles one pillar in each job's process, so caches would gain it nothing.
    """
    return opts.get("__role") != "minion" and parts.is_on(PART, opts)
