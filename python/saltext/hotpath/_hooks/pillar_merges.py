"""Tells `_pillar.merging` which data ``render_pillar`` is about to merge into the pillar."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks import pillar_copies
from saltext.hotpath._hooks._shape import require
from saltext.hotpath._pillar import merging, scope


def wrap(module: ModuleType) -> None:
    cls = module.Pillar
    stock_render = require(cls, "render_pillar", "self", "matches", "errors")
    stock_render_sls = require(cls, "render_pstate", "self", "sls", "saltenv", "mods", "defaults")
    pillar_copies.wrap(module)

    @functools.wraps(stock_render)
    def render_pillar(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_served = (
            scope.is_active()
            and self.merge_strategy in merging.STRATEGIES
            # An override could hand `render_pillar` other data than we have seen.
            and type(self).render_pstate is render_pstate
        )
        token = merging.current.set(merging.Merges() if is_served else None)
        try:
            return stock_render(self, *args, **kwargs)
        finally:
            merging.current.reset(token)

    @functools.wraps(stock_render_sls)
    def render_pstate(self: Any, *args: Any, **kwargs: Any) -> Any:
        merges = merging.current.get()
        if merges is None:
            return stock_render_sls(self, *args, **kwargs)
        merges.next_data = None
        merges.depth += 1
        try:
            result = stock_render_sls(self, *args, **kwargs)
        finally:
            merges.depth -= 1
        if not merges.depth:
            merges.next_data = result[0]
        return result

    cls.render_pillar = render_pillar
    cls.render_pstate = render_pstate
