"""Publishes the broker's statistics for the status, and announces each overload and its end."""

from __future__ import annotations

import functools
import logging
import os
import time

from saltext.hotpath._broker import cause
from saltext.hotpath._broker.activity import Activity
from saltext.hotpath._core import alerts, daemon, procfs, store
from saltext.hotpath.config import Opts

log = logging.getLogger(__name__)

_ALERT_FIELDS = ("peers", "workers", "busy_workers", "queued", "oldest_wait_seconds")


class Statistics(Activity):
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
    #: How long a request has been waiting for memory, and not for a worker.
    memory_wait_seconds: float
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
        self._overloaded_since = time.monotonic()

    def publish(self, opts: Opts, statistics: Statistics) -> None:
        if statistics["overloaded"] != self._is_overloaded:
            self._is_overloaded = statistics["overloaded"]
            data = {key: value for key, value in statistics.items() if key in _ALERT_FIELDS}
            if self._is_overloaded:
                self._announce_overload(opts, statistics, data)
            else:
                self._announce_recovery(opts, data)
        record = {**self._process, "uptime": time.monotonic(), "statistics": statistics}
        self._master.publish("broker", record)

    def _announce_overload(
        self, opts: Opts, statistics: Statistics, data: dict[str, object]
    ) -> None:
        commands, minions, text, advice = found = cause.find(opts, statistics)
        data.update(commands=commands, minions=minions, cause=text, advice=advice)
        alerts.fire(opts, "broker/overloaded", "broker", data)
        # An overload and its end take 15 seconds at least, which limits the rate of these lines.
        self._overloaded_since = time.monotonic()
        log.warning("%s %s", cause.of_overload(statistics, found), advice)

    def _announce_recovery(self, opts: Opts, data: dict[str, object]) -> None:
        alerts.fire(opts, "broker/recovered", "broker", data)
        seconds = time.monotonic() - self._overloaded_since
        log.warning("The request broker has recovered: its overload ended after %.0f s.", seconds)


_reporter = functools.cache(_Reporter)
