"""The tables of git remotes, git locks and beacons in the status's summary. Trouble comes first."""

from __future__ import annotations

from collections.abc import Iterable

from saltext.hotpath._monitoring import text
from saltext.hotpath._monitoring.report import Status
from saltext.hotpath._monitoring.summary import times
from saltext.hotpath._monitoring.summary.page import BAD, NOTICE, PLAIN, Column, Page, Row

_MAX_ROWS = 10
_MAX_LOCKS = 3

_REMOTE_COLUMNS = (
    Column("REMOTE"),
    Column("ROLE", is_optional=True),
    Column("COMMIT", is_optional=True),
    Column("REF", is_optional=True),
    Column("STATE"),
    Column("UPDATED"),
    Column("VIA", is_optional=True),
    Column("CACHE", is_number=True, is_optional=True),
)
_LOCK_COLUMNS = (
    Column("LOCK"),
    Column("REMOTE"),
    Column("HOLDER"),
    Column("TAKEN"),
    Column("PID", is_number=True, is_optional=True),
)
#: The keys that show a beacon's trouble, worst first, and the state that each stands for.
_BEACON_TROUBLES = (
    ("invalid", "invalid", BAD),
    ("stalled", "stalled", BAD),
    ("error", "failing", BAD),
    ("skipped_paths", "skips paths", BAD),
    ("missing_paths", "paths missing", NOTICE),
)
_BEACON_COLUMNS = (
    Column("BEACON"),
    Column("STATE"),
    Column("SENT", is_number=True),
    Column("WAITING", is_number=True),
    Column("LAST LOSS", is_optional=True),
    Column("WATCHING", is_optional=True),
)


def add_remotes(page: Page, status: Status) -> None:
    page.table(_REMOTE_COLUMNS, _worst_first(map(_remote, status.get("remotes") or ())), _MAX_ROWS)


def _remote(remote: Status) -> Row:
    state, colour = "ok", PLAIN
    if remote.get("failing_since"):
        state, colour = "failing", BAD
    elif (remote.get("signatures") or {}).get("refused"):
        state, colour = "unsigned", BAD
    elif not remote.get("last_success"):
        state, colour = "waiting", NOTICE
    elif not remote.get("commit"):
        # A gitfs remote may serve other saltenvs and have no branch for the base.
        state, colour = "no ref", PLAIN if remote.get("role") == "gitfs" else NOTICE
    cells = (
        remote.get("url"),
        remote.get("role"),
        str(remote.get("commit") or "")[:8] or None,
        remote.get("ref"),
        state,
        times.ago(remote.get("last_success")) or "never",
        remote.get("transport") or remote.get("provider"),
        text.size(remote.get("cache_bytes") or 0),
    )
    return Row(cells, colour)


def add_locks(page: Page, status: Status) -> None:
    oldest_first = sorted(status.get("locks") or (), key=lambda lock: -lock["age_seconds"])
    page.table(_LOCK_COLUMNS, [_lock(lock) for lock in oldest_first], _MAX_LOCKS)


def _lock(lock: Status) -> Row:
    name, taken = f"{lock.get('role')} {lock.get('type')}", f"{text.age(lock['age_seconds'])} ago"
    cells = (name, lock.get("remote"), lock.get("holder"), taken, lock.get("pid"))
    return Row(cells, PLAIN if lock.get("holder") == "running" else NOTICE)


def add_beacons(page: Page, status: Status) -> None:
    beacons = (status.get("beacons") or {}).items()
    page.table(_BEACON_COLUMNS, _worst_first(_beacon(*item) for item in beacons), _MAX_ROWS)


def _beacon(name: object, beacon: Status) -> Row:
    troubles = ((state, colour) for key, state, colour in _BEACON_TROUBLES if beacon.get(key))
    is_enabled = beacon.get("enabled", True)
    state, colour = next(troubles, ("ok", PLAIN)) if is_enabled else ("disabled", PLAIN)
    cells = (
        name,
        state,
        f"{beacon['events_sent']:,}" if "events_sent" in beacon else None,
        f"{beacon['backlog'] + beacon.get('deferred', 0):,}" if "backlog" in beacon else None,
        times.ago(beacon.get("last_overflow")),
        text.listing(beacon.get("paths") or beacon.get("services") or (), 2) or None,
    )
    return Row(cells, colour)


def _worst_first(rows: Iterable[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (BAD, NOTICE, PLAIN).index(row.colour))
