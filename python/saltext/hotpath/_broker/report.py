"""Takes the broker's statistics, in the ``MWorkerQueue`` process."""

from __future__ import annotations

import functools
import os
import time
from typing import TypedDict

from saltext.hotpath._core import alerts, daemon, procfs, store
from saltext.hotpath.config import Opts

_IN_ALERTS = ("peers", "workers", "busy_workers", "queued", "oldest_wait_seconds")


class Statistics(TypedDict):
    """A snapshot. Each total counts from the start of the broker's process."""

    #: Open connections to the request port.
    peers: int
    workers: int
    busy_workers: int
    #: Requests that have been read and not begun.
    queued: int
    #: How long the oldest of them has waited.
    oldest_wait_seconds: float
    #: The longest that any request has waited in the last minute, begun or not.
    recent_wait_seconds: float
    memory_bytes: int
    memory_limit_bytes: int
    #: Requests and replies that have moved from memory to disk.
    disk_bytes: int
    #: Set once requests have waited over a second, for workers or memory, for 5 seconds on end.
    #: Cleared once none has waited half a second for 10.
    overloaded: bool
    requests_total: int
    #: Pillars and file reads that were not run, because their asker had gone.
    skipped_total: int
    #: Pillar retries that shared an earlier render.
    joined_total: int
    #: Returns, events and the like that a worker refused when their sender may have given up.
    records_refused_total: int
    workers_lost_total: int
    #: Connections closed for a bad frame, a stall, or want of descriptors.
    connections_refused_total: int
    #: Requests that a worker accepted though the broker could not read them. `queue.py` adds it.
    unread_total: int
    #: Why it could not read the latest. None once no minion counts as unread.
    unread_cause: str | None


def report(opts: Opts, statistics: Statistics) -> None:
    """Take a snapshot, about once a second. No request moves meanwhile, so this must not block."""
    if daemon.current:
        _reporter(daemon.current).take(opts, statistics)


class _Reporter:
    def __init__(self, master: daemon.Daemon) -> None:
        self._master = master
        self._process = {"pid": os.getpid(), "identity": procfs.identity(os.getpid())}
        # A broker that died while overloaded has left it to us to say that this is over.
        last = store.read(master.folder / "broker.json") if master.folder else None
        self._is_overloaded = bool(last and last["statistics"]["overloaded"])

    def take(self, opts: Opts, statistics: Statistics) -> None:
        if statistics["overloaded"] != self._is_overloaded:
            self._is_overloaded = statistics["overloaded"]
            tag = "broker/overloaded" if self._is_overloaded else "broker/recovered"
            alerts.fire(
                opts, tag, "broker", {k: v for k, v in statistics.items() if k in _IN_ALERTS}
            )
        record = {**self._process, "uptime": time.monotonic(), "statistics": statistics}
        self._master.publish("broker", record)


_reporter = functools.cache(_Reporter)
