"""The doctor's check of the master's event bus."""

from __future__ import annotations

import time
from collections.abc import Iterator

from saltext.hotpath._monitoring.finding import WARNING, Finding
from saltext.hotpath._monitoring.report import Status, unix_time

#: In seconds. Any listener falls behind for a moment in a burst.
_SLOW_AFTER = 10


def slow_listeners(status: Status) -> Iterator[Finding]:
    """Report each listener that has not kept up with the bus for a while."""
    for listener in (status.get("events") or {}).get("slow_listeners", ()):
        if time.time() - unix_time(listener["since"]) >= _SLOW_AFTER:
            process = f"process {listener['pid']}" if listener["pid"] else "a listener"
            yield Finding(
                WARNING,
                "slow_listener",
                f"On the event bus, {process} has been behind since {listener['since']}. "
                "Salt keeps its events in memory, and may disconnect it.",
                "If it is the reactor, match fewer events or make its SLS files cheaper. "
                "If it has stopped reading, end it.",
            )
