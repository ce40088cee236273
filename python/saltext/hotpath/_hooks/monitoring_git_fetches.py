"""Records the outcome of each fetch by a stock git provider, for the status and the alerts."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require


def wrap(gitfs: ModuleType) -> None:
    for provider in gitfs.GIT_PROVIDERS.values():
        provider._fetch = _recording(require(provider, "_fetch", "self"))


def _recording(stock: Any) -> Any:
    # Salt calls `_fetch` only once it holds the update lock, so a skipped update is not recorded.
    @functools.wraps(stock)
    def _fetch(self: Any) -> Any:
        if not parts.is_on("git_locks", getattr(self, "opts", {})):
            return stock(self)
        from saltext.hotpath._monitoring import stock_remotes

        return stock_remotes.record_fetch(self, functools.partial(stock, self))

    return _fetch
