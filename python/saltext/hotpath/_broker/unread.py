"""Keeps track of the requests that a worker accepted though the broker could not read them."""

from __future__ import annotations

import time

#: For how many seconds a minion counts as unread, unless one of its requests is read before.
_MEMORY = 3600


class Unread:
    def __init__(self) -> None:
        self.total = 0
        #: The time and the cause for each minion, latest last. None stands for the shared key.
        self._latest: dict[str | None, tuple[float, str]] = {}

    def add(self, minion: str | None, cause: str) -> None:
        self.total += 1
        self.forget(minion)
        self._latest[minion] = time.monotonic(), cause

    def forget(self, minion: str | None) -> None:
        self._latest.pop(minion, None)

    def latest_cause(self) -> str | None:
        moment, cause = next(reversed(self._latest.values()), (0, None))
        if time.monotonic() - moment > _MEMORY:
            self._latest.clear()
        return cause if self._latest else None
