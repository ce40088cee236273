"""The fetch of each of Salt's git providers, whose outcome the status and the alerts need."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require


def wrap(gitfs: ModuleType) -> None:
    for provider in gitfs.GIT_PROVIDERS.values():
        provider._fetch = _watched(require(provider, "_fetch", "self"))


def _watched(stock: Any) -> Any:
    # Salt calls this under the update lock, so an update that is skipped does not count.
    @functools.wraps(stock)
    def _fetch(self: Any) -> Any:
        if not parts.is_on("git_locks", getattr(self, "opts", {})):
            return stock(self)
        from saltext.hotpath._monitoring import stock_remotes

        return stock_remotes.watch(self, functools.partial(stock, self))

    return _fetch
