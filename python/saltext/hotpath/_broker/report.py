"""Publishes the broker's statistics for the status, and fires the alerts about overload."""

from __future__ import annotations

import functools
import os
import time
from typing import TypedDict

from saltext.hotpath._core import alerts, daemon, procfs, store
from saltext.hotpath.config import Opts

_ALERT_FIELDS = ("peers", "workers", "busy_workers", "queued", "oldest_wait_seconds")


class Statistics(TypedDict):
    """A snapshot of the broker's state. Each total counts from the start of its process."""

    #: Open connections to the request port.
    peers: int
    workers: int
    busy_workers: int
    #: Requests that have been read, and that no worker has begun.
    queued: int
    #: How long the oldest queued request has waited.
    oldest_wait_seconds: float
    #: The longest wait of any request in the last minute, including requests that still wait.
    recent_wait_seconds: float
    memory_bytes: int
    memory_limit_bytes: int
    #: Requests and replies that have moved from memory to disk.
    disk_bytes: int
    #: Set once requests have waited over a second, for a worker or for memory, for 5 seconds in a
    #: row. Cleared once no request has waited half a second for 10 seconds.
    overloaded: bool
    requests_total: int
    #: Pillar and file requests that were not run, because their client had disconnected.
    skipped_total: int
    #: Pillar retries that shared an earlier render.
    joined_total: int
    #: Writes, such as returns and events, that a worker refused after their sender may have given
    #: up.
    records_refused_total: int
    workers_lost_total: int
    #: Connections that were closed for a protocol error, for a stall, or to free a descriptor.
    connections_refused_total: int
    #: Requests that a worker accepted though the broker could not read them. `queue.py` adds it.
    unread_total: int
    #: Why the broker could not read the latest such request. None once the failures have ended.
    unread_cause: str | None


def report(opts: Opts, statistics: Statistics) -> None:
    """Publish a snapshot. The event loop calls this about once a second, so it must not block."""
    if daemon.current:
        _reporter(daemon.current).publish(opts, statistics)


class _Reporter:
    def __init__(self, master: daemon.Daemon) -> None:
        self._master = master
        self._process = {"pid": os.getpid(), "identity": procfs.identity(os.getpid())}
        # If the last broker died while overloaded, this one must fire the recovery alert.
        last = store.read(master.folder / "broker.json") if master.folder else None
        self._is_overloaded = bool(last and last["statistics"]["overloaded"])

    def publish(self, opts: Opts, statistics: Statistics) -> None:
        if statistics["overloaded"] != self._is_overloaded:
            self._is_overloaded = statistics["overloaded"]
            tag = "broker/overloaded" if self._is_overloaded else "broker/recovered"
            alerts.fire(
                opts, tag, "broker", {k: v for k, v in statistics.items() if k in _ALERT_FIELDS}
            )
        record = {**self._process, "uptime": time.monotonic(), "statistics": statistics}
        self._master.publish("broker", record)


_reporter = functools.cache(_Reporter)
