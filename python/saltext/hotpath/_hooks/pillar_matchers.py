"""Has the entries of one minion's top file share a loader of matchers, as they do on Salt 3008.

Older Salts build one or two loaders for each entry. Nothing is kept once the top file is matched.
"""

from __future__ import annotations

import functools
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import salt.loader

from saltext.hotpath._hooks._shape import require
from saltext.hotpath._pillar import salt_files, scope

#: While a top file is being matched: its loader, once there is one.
_shared: ContextVar[list[Any] | None] = ContextVar("pillar_matchers", default=None)


def wrap(module: ModuleType) -> None:
    stock_match = require(module.Pillar, "top_matches", "self", "top", "reload")
    stock_matchers = salt.loader.matchers

    @functools.wraps(stock_match)
    def top_matches(self: Any, *args: Any, **kwargs: Any) -> Any:
        token = _shared.set([] if scope.is_active() else None)
        try:
            return stock_match(self, *args, **kwargs)
        finally:
            _shared.reset(token)

    @functools.wraps(stock_matchers)
    def matchers(opts: Any, *args: Any, **kwargs: Any) -> Any:
        shared = _shared.get()
        if shared is None or args or kwargs:
            return stock_matchers(opts, *args, **kwargs)
        if shared and shared[0].opts == opts:
            return shared[0]
        loader = stock_matchers(opts)
        # A site's own matcher might keep state from one entry to the next.
        if all(salt_files.is_salts(path) for path, *_ in loader.file_mapping.values()):
            shared[:] = [loader]
        return loader

    module.Pillar.top_matches = top_matches
    salt.loader.matchers = matchers
