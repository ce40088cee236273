"""The lines and tables of the status's summary that say what a master is busy with."""

from __future__ import annotations

from collections.abc import Iterator

from saltext.hotpath._core import pillar_times
from saltext.hotpath._monitoring import text
from saltext.hotpath._monitoring.report import Status
from saltext.hotpath._monitoring.summary import times
from saltext.hotpath._monitoring.summary.page import NOTICE, PLAIN, Column, Page, Row

#: A request that has ended is listed if it took this many seconds.
_SLOW = 1
_MAX_RUNNING = 5
_MAX_ENDED = 3
_MAX_COMMANDS = 3
#: How many commands are listed beyond those, because they have errors.
_MAX_FAILING = 2
_MAX_NAMES = 3

_REQUEST_COLUMNS = (
    Column("COMMAND"),
    Column("MINION"),
    Column("TIME", is_number=True),
    Column("STATE"),
    Column("WORKER", is_number=True, is_optional=True),
    Column("SLOWEST STEP"),
)
_COMMAND_COLUMNS = (
    Column("COMMAND"),
    Column("COUNT", is_number=True),
    Column("ERRORS", is_number=True, is_optional=True),
    Column("WAIT P50", is_number=True, is_optional=True),
    Column("WAIT P99", is_number=True, is_optional=True),
    Column("RUN P50", is_number=True, is_optional=True),
    Column("RUN P99", is_number=True),
)


def broker(status: Status) -> Iterator[str]:
    stats = status.get("broker") or {}
    if stats.get("state") != "running":
        yield from [str(stats.get("state"))] if stats else []
        return
    if stats.get("overloaded"):
        yield "overloaded"
    yield f"{stats.get('busy_workers', 0)} of {text.count(stats.get('workers', 0), 'worker')} busy"
    yield f"{stats.get('queued', 0):,} queued"
    yield f"recent wait {text.duration(stats.get('recent_wait_seconds', 0))}"
    yield text.count(stats.get("peers", 0), "connection")
    for key, place in (("memory_bytes", "in memory"), ("disk_bytes", "on disk")):
        if stats.get(key, 0) >= 1 << 20:
            yield f"{text.size(stats[key])} {place}"


def queue(status: Status) -> Iterator[str]:
    waiting = (status.get("broker") or {}).get("queue") or {}
    # The order of a mapping's keys may be lost on its way here.
    ordered = sorted(waiting.items(), key=lambda item: -item[1]["count"])
    names = (
        f"{entry['count']:,} {command} (oldest {text.duration(entry['oldest_wait_seconds'])})"
        for command, entry in ordered
    )
    yield text.listing(names, _MAX_NAMES)


def top_minions(status: Status) -> Iterator[str]:
    """Name those that took a second or more of the workers' time in the last minute."""
    minions = (status.get("broker") or {}).get("top_minions") or []
    names = [
        f"{_sender(one)} ({text.duration(one['worker_seconds'])}, mostly {one.get('command')})"
        for one in minions
        if one["worker_seconds"] >= _SLOW
    ]
    yield from names[:_MAX_NAMES]


def add_requests(page: Page, status: Status) -> None:
    """List the requests that run now, and then the slowest that have ended lately."""
    stats = status.get("broker") or {}
    if "running" in stats:
        running, ended = stats["running"], stats.get("slowest") or []
    else:
        # Without the broker, only the pillar part knows of slow requests.
        compiles = [{"command": "_pillar", **one} for one in status.get("slow_pillars") or []]
        running = [one for one in compiles if not one.get("ended")]
        ended = [one for one in compiles if one.get("ended")]
    slow = [one for one in ended if one["seconds"] >= _SLOW][:_MAX_ENDED]
    rows = [_request(one) for one in (*running[:_MAX_RUNNING], *slow)]
    page.table(_REQUEST_COLUMNS, rows, len(rows))
    if len(running) > _MAX_RUNNING:
        page.line(f"and {len(running) - _MAX_RUNNING:,} more running")


def _request(request: Status) -> Row:
    state = "running"
    if request.get("ended"):
        state = f"{'failed' if request.get('failed') else 'ended'} {times.ago(request['ended'])}"
    steps, seconds = request.get("steps"), request["seconds"]
    cells = (request.get("command"), _sender(request), text.duration(seconds), state)
    return Row(
        (*cells, request.get("pid"), _step(steps[0]) if steps else None),
        NOTICE if state == "running" and seconds >= _SLOW else PLAIN,
    )


def _sender(request: Status) -> str:
    return str(request.get("minion") or request.get("address") or "unknown")


def _step(step: Status) -> str:
    words = (step.get("kind"), pillar_times.file_to_edit(step) or step.get("name"))
    return f"{' '.join(str(word) for word in words if word)} ({text.duration(step['seconds'])})"


def add_commands(page: Page, status: Status) -> None:
    """List the commands that have taken the most of the workers' time, and then any with errors."""
    commands = (status.get("broker") or {}).get("commands") or {}
    names = sorted(commands, key=lambda name: _worker_time(commands[name]), reverse=True)
    rest = sorted(names[_MAX_COMMANDS:], key=lambda name: -commands[name].get("errors", 0))
    failing = sum(bool(commands[name].get("errors")) for name in rest[:_MAX_FAILING])
    rows = [_command(name, commands[name]) for name in (*names[:_MAX_COMMANDS], *rest)]
    page.table(_COMMAND_COLUMNS, rows, _MAX_COMMANDS + failing)


def _worker_time(stats: Status) -> tuple[float, float]:
    """The time of the last minute, and then all the time, which ranks an idle master's commands."""
    return stats.get("recent_worker_seconds", 0), (stats.get("run_seconds") or {}).get("sum", 0)


def _command(name: object, stats: Status) -> Row:
    percentiles = (
        (stats.get(time) or {}).get(percentile)
        for time in ("wait_seconds", "run_seconds")
        for percentile in ("p50", "p99")
    )
    shown = (None if seconds is None else text.duration(seconds) for seconds in percentiles)
    return Row((name, f"{stats['count']:,}", f"{stats.get('errors', 0):,}", *shown))
