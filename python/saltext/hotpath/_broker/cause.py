"""Tells from the broker's statistics why requests wait, for the log, the alert and the doctor.

Slow requests that hold most of the busy workers are the cause. If there are none, the cause is the
number of requests, and the worker time of the last minute shows whose they are.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._broker import activity, advice
from saltext.hotpath._broker.activity import Consumer, Request
from saltext.hotpath._core import pillar_times

#: A request that has run this many seconds holds its worker, and a wait this long is not by chance.
_LONG_SECONDS = 1
#: A command or a minion is named only if it took this share of the worker time.
_MIN_SHARE = 0.1
#: A minion with this share of the worker time is the cause, and not one of a herd.
_DOMINANT_SHARE = 0.5
#: How many requests, commands or minions a sentence names.
_MAX_NAMED = 3

#: The broker's statistics, which lack the activity if the broker is of an earlier release.
_Statistics = Mapping[str, Any]


class Cause(NamedTuple):
    commands: list[str]
    minions: list[str]
    text: str
    advice: str


def find(opts: config.Opts, statistics: _Statistics) -> Cause:
    if statistics.get("memory_wait_seconds", 0) >= _LONG_SECONDS:
        return Cause(
            list(statistics["queue"])[:_MAX_NAMED],
            [],
            "They wait for memory, which large requests or unread replies have filled.",
            "Look in the log for a warning about the broker's disk space, or raise "
            "hotpath_broker_memory_mb.",
        )
    if not statistics["workers"]:
        fix = "Look in the master's log for why its workers do not start."
        return Cause([], [], "No worker is connected.", fix)
    running = statistics.get("running") or []
    slow = [request for request in running if request["seconds"] >= _LONG_SECONDS]
    if slow and 2 * len(slow) >= len(running):
        return _of_slow_requests(opts, statistics, slow)
    return _of_worker_time(opts, statistics)


def of_overload(statistics: _Statistics, cause: Cause) -> str:
    """Return the message about an overload: what waits, and why."""
    queued = statistics["queued"]
    waiting = "1 request waits" if queued == 1 else f"{queued} requests wait"
    if queues := list((statistics.get("queue") or {}).items())[:_MAX_NAMED]:
        by_command = ", ".join(f"{queue['count']} {command}" for command, queue in queues)
        waiting += f" ({by_command})"
    elif not queued:
        # An overload outlasts its queue by some seconds.
        waiting = f"requests have just waited up to {statistics['recent_wait_seconds']:.0f} s"
    return f"The request broker is overloaded: {waiting}. {cause.text}".strip()


def _of_slow_requests(opts: config.Opts, statistics: _Statistics, slow: list[Request]) -> Cause:
    groups: dict[str, list[Request]] = {}
    for request in slow:
        groups.setdefault(activity.describe(request), []).append(request)
    ranked = sorted(groups.values(), key=lambda group: -sum(each["seconds"] for each in group))
    named = [group[0] for group in ranked[:_MAX_NAMED]]
    phrases = [_describe_group(group) for group in ranked[:_MAX_NAMED]]
    if others := sum(map(len, ranked[_MAX_NAMED:])):
        phrases.append(f"{others} more")
    worst = named[0]
    text = f"Slow requests hold {len(slow)} of {statistics['workers']} workers: {_join(phrases)}."
    workers = advice.on_workers(opts)
    if len(ranked[0]) > 1 and 2 * len(ranked[0]) > len(slow):
        workers = "More workers would not help for long, since one sender fills them."
    workers += advice.on_pools(opts, worst["command"])
    return Cause(
        _unique(request["command"] for request in named),
        _unique(request["minion"] for request in named),
        text + pillar_times.summarize(worst["steps"]),
        f"{advice.for_command(opts, worst['command'], worst['steps'])} {workers}",
    )


def _describe_group(alike: list[Request]) -> str:
    several = f"{len(alike)} workers, up to " if len(alike) > 1 else ""
    return f"{activity.describe(alike[0])} ({several}{alike[0]['seconds']:.0f} s)"


def _of_worker_time(opts: config.Opts, statistics: _Statistics) -> Cause:
    commands = statistics.get("commands") or {}
    seconds = {name: totals["recent_worker_seconds"] for name, totals in commands.items()}
    if not (total := sum(seconds.values())):
        return Cause([], [], "", advice.on_workers(opts))
    names = [name for name in seconds if seconds[name] >= _MIN_SHARE * total][:_MAX_NAMED]
    names = names or list(seconds)[:1]
    consumers: list[Consumer] = [
        consumer
        for consumer in statistics["top_minions"][:_MAX_NAMED]
        if consumer["worker_seconds"] >= _MIN_SHARE * total
    ]
    by_command = _join([f"{name} ({seconds[name] / total:.0%})" for name in names])
    by_sender = _join(
        [
            f"{activity.describe_sender(consumer)} ({consumer['worker_seconds'] / total:.0%}, in "
            f"{consumer['requests']} requests)"
            for consumer in consumers
        ]
    )
    text = (
        f"In the last minute, the workers spent their time on {by_command}, for "
        f"{by_sender or 'many minions, of which none stands out'}."
    )
    dominant = next((c for c in consumers if c["worker_seconds"] >= _DOMINANT_SHARE * total), None)
    command = dominant["command"] if dominant else names[0]
    example = _slowest_like(statistics, command, consumers)
    steps = example["steps"] if example else []
    fix = advice.for_command(opts, command, steps)
    if not dominant:
        fix += f" {advice.on_workers(opts)}"
    elif not example:
        fix = (
            f"Find out what makes {activity.describe_sender(dominant)} send so many requests, such "
            f"as a schedule, a beacon or a reactor that loops. {fix}"
        )
    return Cause(
        names,
        _unique(consumer["minion"] for consumer in consumers),
        text + pillar_times.summarize(steps),
        fix,
    )


def _slowest_like(
    statistics: _Statistics, command: str, consumers: list[Consumer]
) -> Request | None:
    """Return a slow request that shows where the time of `command` or of `consumers` went."""
    minions = [consumer["minion"] for consumer in consumers]
    if not minions and (statistics["commands"][command]["run_seconds"]["p90"] or 0) < _LONG_SECONDS:
        return None  # An odd slow request says nothing about a herd of quick ones.
    requests: list[Request] = [*statistics["running"], *statistics["slowest"]]
    alike = [
        request
        for request in requests
        if request["command"] == command
        and request["seconds"] >= _LONG_SECONDS
        and (request["minion"] in minions or not minions)
    ]
    return max(alike, key=lambda request: request["seconds"], default=None)


def _unique(names: Iterable[str | None]) -> list[str]:
    return list(dict.fromkeys(name for name in names if name is not None))


def _join(phrases: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))
