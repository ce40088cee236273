"""Tracks the requests that a worker accepted though the broker could not read them.

The status reports them as ``unread_total`` and ``unread_cause``.
"""

from __future__ import annotations

import time

#: How long a minion's failure is reported, unless the broker reads one of its requests sooner.
_RETENTION_SECONDS = 3600


class ReadFailures:
    def __init__(self) -> None:
        self.total = 0
        #: The time and cause of each minion's last failure, latest last. The key None stands for
        #: requests under the shared key.
        self._latest: dict[str | None, tuple[float, str]] = {}

    def add(self, minion: str | None, cause: str) -> None:
        self.total += 1
        self.forget(minion)
        self._latest[minion] = time.monotonic(), cause

    def forget(self, minion: str | None) -> None:
        self._latest.pop(minion, None)

    def latest_cause(self) -> str | None:
        failed_at, cause = next(reversed(self._latest.values()), (0, None))
        if time.monotonic() - failed_at > _RETENTION_SECONDS:
            self._latest.clear()
        return cause if self._latest else None
