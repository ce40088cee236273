"""Logs the requests that run too long, and remembers the slowest ones for the status."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from pathlib import Path

from saltext.hotpath._broker import activity
from saltext.hotpath._broker.activity import Activity, EndedRequest, Request
from saltext.hotpath._core import pillar_times
from saltext.hotpath._core.log_limit import LogLimit

log = logging.getLogger(__name__)

#: The status lists this many of the requests that ended in this many minutes.
MAX_SLOWEST = 10
SLOWEST_MINUTES = 15


class SlowRequests:
    """Follows the broker's reports. Each `now` is a monotonic time."""

    def __init__(self, threshold: float, times_folder: Path | None = None) -> None:
        """`times_folder` is the status folder, if the ``pillar`` part writes its times there."""
        self._threshold = threshold or float("inf")
        self._times_folder = times_folder
        self._limit = LogLimit()
        #: The workers that were in a slow request at the last report, and whether it was logged.
        self._slow_workers: dict[int | None, bool] = {}
        self._slowest_by_minute: dict[int, list[EndedRequest]] = {}

    def update(self, report: Activity, now: float) -> None:
        """Log what is new in `report`, and complete its ``running`` and its ``slowest``."""
        for request in report["running"]:
            self._add_steps(request, time.time())
        self._log_summary(now)
        self._log_ended(report["slowest"], now)
        self._log_running(report["running"], now)
        report["slowest"] = self._remember(report["slowest"], now)

    def _add_steps(self, request: Request, end: float) -> None:
        folder, pid = self._times_folder, request["pid"]
        is_slow = request["seconds"] >= min(self._threshold, pillar_times.SLOW_SECONDS)
        if folder and pid and is_slow and request["command"] == "_pillar":
            start = end - request["seconds"]
            request["steps"] = pillar_times.steps_of_request(folder, pid, start, end)

    def _remember(self, ended: list[EndedRequest], now: float) -> list[EndedRequest]:
        minute = int(now // 60)
        by_minute = self._slowest_by_minute
        by_minute[minute] = _slowest([*by_minute.get(minute, ()), *ended])
        for request in ended[:MAX_SLOWEST]:
            if request in by_minute[minute]:
                self._add_steps(request, request["ended"])
        for old in [old for old in by_minute if minute - old > SLOWEST_MINUTES]:
            del by_minute[old]
        return _slowest(request for requests in by_minute.values() for request in requests)

    def _log_ended(self, ended: list[EndedRequest], now: float) -> None:
        for request in ended:
            if request["seconds"] < self._threshold:
                break
            is_logged = self._slow_workers.pop(request["pid"], None)
            if is_logged or (is_logged is None and self._admits(request, now)):
                self._add_steps(request, request["ended"])
                _log(request, "failed after" if request["failed"] else "took")

    def _log_running(self, running: list[Request], now: float) -> None:
        """Log a request once it passes the threshold, since it may never end."""
        known, self._slow_workers = self._slow_workers, {}
        for request in running:
            if request["seconds"] < self._threshold:
                break
            if (pid := request["pid"]) not in known:
                known[pid] = self._admits(request, now)
                if known[pid]:
                    _log(request, "has been running for")
            self._slow_workers[pid] = known[pid]

    def _admits(self, request: Request, now: float) -> bool:
        return self._limit.admits(activity.describe(request), now)

    def _log_summary(self, now: float) -> None:
        limit = self._limit
        if limit.suppressed and now >= limit.window_end:
            log.warning(
                "%d more slow requests of the last minute were not logged. The latest was %s.",
                limit.suppressed,
                limit.latest,
            )
            limit.suppressed = 0


def _slowest(requests: Iterable[EndedRequest]) -> list[EndedRequest]:
    return sorted(requests, key=lambda request: -request["seconds"])[:MAX_SLOWEST]


def _log(request: Request, verb: str) -> None:
    log.warning(
        "Slow request: %s %s %.1f s in worker %s, after %.1f s in the queue.%s",
        activity.describe(request),
        verb,
        request["seconds"],
        request["pid"],
        request["wait_seconds"],
        pillar_times.summarize(request["steps"]),
    )
