"""The doctor's checks of the master's requests: the broker's state, its queue, and slow ones."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import salt.config

from saltext.hotpath import config
from saltext.hotpath._broker import activity, advice, cause
from saltext.hotpath._core import pillar_times
from saltext.hotpath._monitoring import text
from saltext.hotpath._monitoring.finding import INFO, SERIOUS, WARNING, Finding, usage_severity
from saltext.hotpath._monitoring.report import Status, unix_time

#: For how many seconds after its end a slow request is reported.
_SLOW_WINDOW = 60
#: How many slow requests are reported. The status lists the others.
_MAX_SLOW = 3


def broker(opts: config.Opts, status: Status) -> Iterator[Finding]:
    stats = status.get("broker")
    if not stats:
        return
    if stats["state"] != "running":
        yield Finding(
            SERIOUS,
            "broker_down",
            f"The request broker, process {stats['pid']}, is {stats['state']}: "
            "no request is answered.",
            "Restart salt-master, unless it has replaced the process within half a minute.",
        )
        return
    found = cause.find(opts, stats)
    wait, timeout = stats["recent_wait_seconds"], _request_timeout(opts)
    if severity := usage_severity(wait, timeout, warning=0.5, serious=0.8):
        message = f"Requests wait in the queue for up to {wait:.0f} s, and time out at {timeout} s."
        yield Finding(severity, "queue_wait", f"{message} {found.text}".strip(), found.advice)
    if stats["overloaded"]:
        yield Finding(WARNING, "broker_overloaded", cause.of_overload(stats, found), found.advice)
    if stats["records_refused_total"]:
        yield Finding(
            WARNING,
            "records_lost",
            f"Workers have refused {stats['records_refused_total']} returns or events.",
            "The master's log has the cause. If they waited long, it also says what kept the "
            "workers busy.",
        )
    if usage_severity(stats["memory_bytes"], stats["memory_limit_bytes"]):
        yield Finding(
            WARNING,
            "broker_memory",
            f"The request broker holds {stats['memory_bytes'] >> 20} MiB, "
            f"of {stats['memory_limit_bytes'] >> 20}.",
            "Raise hotpath_broker_memory_mb, and restart the master.",
        )


def _request_timeout(opts: config.Opts) -> int:
    """The timeout is the minions' setting. Assume Salt's default, unless the master has the key."""
    key = "request_channel_timeout"
    return config.whole_number(opts, key, salt.config.DEFAULT_MINION_OPTS.get(key, 60), minimum=1)


def unread_requests(status: Status) -> Iterator[Finding]:
    """Check that the broker can decrypt the requests that the workers can."""
    stats = status.get("broker") or {}
    if unread_cause := stats.get("unread_cause"):
        yield Finding(
            SERIOUS,
            "broker_cannot_read",
            f"The request broker could not read {stats['unread_total']} requests that workers "
            f"accepted. Of the latest, {unread_cause}. Such requests are served, but without fair "
            "queuing, worker pools, dropping of abandoned pillars or joining of retries.",
            "If a file is named, let the master's user read it. Otherwise install a "
            "saltext-hotpath that suits this Salt, and restart the master.",
        )


def slow_requests(opts: config.Opts, status: Status) -> Iterator[Finding]:
    """Report what runs longer than ``hotpath_slow_request_seconds``, or has just done so."""
    threshold = config.SLOW_REQUEST_SECONDS.read(opts) or float("inf")
    stats = status.get("broker") or {}
    requests: list[Any]
    if "running" in stats:
        requests = [*stats["running"], *stats["slowest"]]
    else:
        requests = [{**each, "command": "_pillar"} for each in status.get("slow_pillars", ())]
    groups: dict[str, list[Any]] = {}
    for request in requests:
        ended = request.get("ended")
        is_recent = not ended or time.time() - unix_time(ended) < _SLOW_WINDOW
        if is_recent and request["seconds"] >= threshold:
            groups.setdefault(activity.describe(request), []).append(request)
    for subject, group in list(groups.items())[:_MAX_SLOW]:
        yield _slow_request(opts, subject, group)


def _slow_request(opts: config.Opts, subject: str, alike: list[Any]) -> Finding:
    """`alike` has the requests of one command and sender, first those that still run."""
    worst = alike[0]
    fix = advice.for_command(opts, worst["command"], worst["steps"])
    steps, duration = pillar_times.summarize(worst["steps"]), text.duration(worst["seconds"])
    if worst.get("ended"):
        message = f"A slow request, {subject}, took {duration}.{steps}"
        return Finding(INFO, "slow_request", message, fix)
    overdue = [
        str(request["pid"])
        for request in alike
        if not request.get("ended") and request["seconds"] >= _request_timeout(opts)
    ]
    if overdue:
        fix += f" If it hangs, run kill -9 {' '.join(overdue)}: Salt replaces a worker that dies."
    message = (
        f"A slow request, {subject}, has been running for {duration} in worker "
        f"{worst['pid']}.{steps}"
    )
    return Finding(WARNING, "slow_request", message, fix)
