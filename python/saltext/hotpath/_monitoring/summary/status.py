"""The summary of the status: what is wrong, a line for each part at work, and then tables."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from saltext.hotpath import config
from saltext.hotpath._monitoring import doctor, text
from saltext.hotpath._monitoring.finding import INFO, SEVERITIES, Finding
from saltext.hotpath._monitoring.report import Status
from saltext.hotpath._monitoring.summary import activity, findings, tables, times
from saltext.hotpath._monitoring.summary.page import BAD, GOOD, HEADING, Page

_MAX_PROBLEMS = 4
_MAX_PROBLEM_LINES = 3
_LABEL_WIDTH = 9
_COMMIT = re.compile(r"(?<= )([0-9a-f]{8})[0-9a-f]{32}\b")


def add(page: Page, minion: str | None, status: Status, opts: config.Opts) -> None:
    problems = _problems(status, opts)
    colour = findings.COLOURS[problems[0].severity] if problems else GOOD
    name = minion or status["daemon"]["role"]
    page.line(_daemon(status), label=f"{name}: ", label_colour=colour, hang=4)
    with page.indented(0 if minion is None else 4):
        if problems:
            _add_problems(page, problems)
            page.gap()
        with page.section("the parts"):
            _add_parts(page, status)
        for label, describe in _LINES:
            with page.section(label.lower()):
                if words := ", ".join(describe(status)):
                    page.line(words, label=label.ljust(_LABEL_WIDTH))
        for subject, add_table in _TABLES:
            with page.section(subject):
                add_table(page, status)


def _problems(status: Status, opts: config.Opts) -> list[Finding]:
    """Return the doctor's findings that need only the status, worst first."""
    found: list[Finding] = []
    for check in doctor.checks_of_status(opts, status):
        try:
            found.extend(finding for finding in check if finding.severity != INFO)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
            continue  # The status is of a release that lacks what this check needs.
    return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))


def _add_problems(page: Page, problems: list[Finding]) -> None:
    for problem in problems[:_MAX_PROBLEMS]:
        page.line(
            _COMMIT.sub(r"\1", times.as_ages(problem.message)),
            label=problem.severity.ljust(_LABEL_WIDTH),
            label_colour=findings.COLOURS[problem.severity],
            max_lines=_MAX_PROBLEM_LINES,
        )
    if len(problems) > _MAX_PROBLEMS:
        more = text.count(len(problems) - _MAX_PROBLEMS, "more problem")
        page.line(f"hotpath.doctor has the fixes, and {more}.", BAD)
    else:
        page.line(f"hotpath.doctor has the fix{'es' * (len(problems) > 1)}.", HEADING)


def _daemon(status: Status) -> str:
    daemon, versions = status["daemon"], status.get("versions") or {}
    words = [str(daemon.get("state"))]
    if daemon.get("state") == "running" and daemon.get("started"):
        words += [f"started {times.ago(daemon['started'])}", f"pid {daemon.get('pid')}"]
    names = {"hotpath": "hotpath", "salt": "Salt"}
    words += [f"{name} {versions[key]}" for key, name in names.items() if versions.get(key)]
    return ", ".join(words)


def _add_parts(page: Page, status: Status) -> None:
    """Add a line for each state that parts are in."""
    # Without a daemon, the status says which parts would serve.
    at_work = "serving" if status["daemon"].get("state") == "running" else "on"
    by_state: dict[str, list[str]] = {at_work: [], "idle": [], "off": []}
    for part, entry in status["parts"].items():
        state = entry.get("state")
        if state == "on":
            state = at_work if entry.get("serving", True) else "idle"
        by_state.setdefault(str(state), []).append(str(part))
    for state, parts in by_state.items():
        if parts:
            page.line(", ".join(parts), label=f"{state.capitalize()} ".ljust(_LABEL_WIDTH))


def _left_to_stock(status: Status) -> Iterator[str]:
    roles = status["parts"].get("git_provider", {}).get("left_to_stock") or {}
    return (f"serves {role}: {reason}" for role, reason in roles.items())


def _client(status: Status) -> Iterator[str]:
    client = status.get("client") or {}
    if client.get("requests"):
        yield text.count(client["requests"], "request")
        yield text.count(client.get("timeouts", 0), "timeout")
        yield text.count(client.get("reconnects", 0), "reconnect")


def _pillar(status: Status) -> Iterator[str]:
    caches = ((status.get("pillar") or {}).get("caches") or {}).values()
    hits, misses = (sum(cache.get(key, 0) for cache in caches) for key in ("hits", "misses"))
    if hits or misses:
        yield f"cache hits {hits:,} ({100 * hits // (hits + misses)}%), misses {misses:,}"


def _events(status: Status) -> Iterator[str]:
    events = status.get("events") or {}
    if events.get("published"):
        yield f"{events['published']:,} published"
        yield text.count(events.get("listeners", 0), "listener")
        if slow := events.get("slow_listeners"):
            yield f"{len(slow)} behind"


def _syndic(status: Status) -> Iterator[str]:
    if syndic := status.get("syndic"):
        yield _daemon(syndic)
        yield from _client(syndic)


_LINES: tuple[tuple[str, Callable[[Status], Iterator[str]]], ...] = (
    ("Stock", _left_to_stock),
    ("Broker", activity.broker),
    ("Queue", activity.queue),
    ("Busiest", activity.top_minions),
    ("Pillar", _pillar),
    ("Events", _events),
    ("Client", _client),
    ("Syndic", _syndic),
)
_TABLES: tuple[tuple[str, Callable[[Page, Status], None]], ...] = (
    ("the requests", activity.add_requests),
    ("the commands", activity.add_commands),
    ("the remotes", tables.add_remotes),
    ("the locks", tables.add_locks),
    ("the beacons", tables.add_beacons),
)
