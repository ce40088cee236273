"""Publishes a worker's cache counters, and adds up those of all workers for the status."""

from __future__ import annotations

import multiprocessing
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from saltext.hotpath._core import daemon, store
from saltext.hotpath._pillar import cache

#: How the name of each worker's status file starts.
PREFIX = "pillar-caches-"
CACHES = ("templates", "file_mappings", "module_code", "entry_points")
_COUNTERS = ("hits", "misses", "evictions", "entries", "bytes")
_WORKER_NAME = re.compile(r"MWorker\b")


def publish() -> None:
    """Write this process's counters, if it is one of a master's workers.

    The file goes by the worker's name, which its replacement inherits, so files do not pile up.
    """
    name = multiprocessing.current_process().name
    if daemon.current and _WORKER_NAME.match(name):
        daemon.current.publish(PREFIX + store.digest(name), {"caches": cache.statistics()})


def total(published: Iterable[store.JsonObject]) -> dict[str, Any]:
    """Return the sum of the workers' status files."""
    sums = {name: Counter(dict.fromkeys(_COUNTERS, 0)) for name in CACHES}
    for content in published:
        for name, counters in sums.items():
            counters.update(content.get("caches", {}).get(name, {}))
    return {name: dict(counters) for name, counters in sums.items()}
