"""The part of the broker's statistics that says what the workers do, and the words for it.

None of it holds a request's arguments or data. ``docs/slow-master.md`` describes each key.
"""

from __future__ import annotations

from typing import TypedDict

from saltext.hotpath._core.pillar_times import TimedStep


class Sender(TypedDict):
    #: None unless the request was decrypted and names a minion.
    minion: str | None
    address: str | None


class Request(Sender):
    #: The worker's process.
    pid: int | None
    command: str
    #: The run time, so far or in all.
    seconds: float
    wait_seconds: float
    #: Where a slow pillar's time went. `slow_requests` fills it in.
    steps: list[TimedStep]


class EndedRequest(Request):
    failed: bool
    #: A Unix time.
    ended: float


class Consumer(Sender):
    """The worker time of the last minute that one minion took, or else one address."""

    worker_seconds: float
    requests: int
    #: The command that took most of that time.
    command: str


class Queue(TypedDict):
    count: int
    oldest_wait_seconds: float


class Distribution(TypedDict):
    """Percentiles of the latest durations, and a histogram of all since the broker's start."""

    p50: float | None
    p90: float | None
    p99: float | None
    max: float | None
    sum: float
    #: For each of ``histogram_bounds_seconds``, how many durations were no longer.
    buckets: list[int]


class CommandTotals(TypedDict):
    #: Requests that have ended, and those of them that failed.
    count: int
    errors: int
    recent_worker_seconds: float
    wait_seconds: Distribution
    run_seconds: Distribution


class Activity(TypedDict):
    """Each list and mapping starts with its largest entry."""

    running: list[Request]
    queue: dict[str, Queue]
    commands: dict[str, CommandTotals]
    histogram_bounds_seconds: list[float]
    top_minions: list[Consumer]
    #: The native broker lists those that ended since its last report. `slow_requests` replaces
    #: them with the slowest of a longer time.
    slowest: list[EndedRequest]


def describe_sender(sender: Sender) -> str:
    if sender["minion"] is not None:
        return f"the minion {sender['minion']!r}"
    return f"a client at {sender['address']}" if sender["address"] else "a client"


def describe(request: Request) -> str:
    """Return a phrase such as ``_pillar of the minion 'web1'``."""
    command = {"other": "an unknown command", "unreadable": "an unreadable request"}
    return f"{command.get(request['command'], request['command'])} of {describe_sender(request)}"
