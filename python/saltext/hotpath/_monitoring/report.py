"""Puts together what ``hotpath.status`` says."""

from __future__ import annotations

import time
from datetime import datetime, timezone
from typing import Any

from saltext.hotpath import _git, _hooks, _monitoring, config
from saltext.hotpath._core import daemon, parts, procfs
from saltext.hotpath._git import health
from saltext.hotpath._monitoring import limits, locks, redaction, sighting, stock_remotes
from saltext.hotpath._monitoring.sighting import Sighting

Status = dict[str, Any]

#: The broker reports each second. After this many without a word, its figures are not live.
_BROKER_SILENCE = 15
#: The keys that hold Unix times in the records.
_TIMES = {
    "started",
    "last_overflow",
    "last_limit_hit",
    "last_restart",
    "last_success",
    "last_error_time",
    "failing_since",
}


def look(opts: config.Opts) -> list[Sighting]:
    """Return the daemon of `opts`, and then any syndic beside it."""
    if opts.get("__role") != "master":
        return [sighting.find("minion", opts)]
    master, syndic = sighting.find("master", opts), sighting.find("syndic", opts)
    has_syndic = syndic.is_running or (syndic.record and opts.get("syndic_master"))
    return [master, syndic] if has_syndic else [master]


def status(opts: config.Opts, sightings: list[Sighting] | None = None) -> Status:
    main, *syndics = sightings or look(opts)
    if daemon.current and main.record is daemon.current.record:
        # A job can check the seams that its daemon has not come to, and tells it of any fault.
        _monitoring.check_parts(opts)
    report = _of_daemon(main, opts)
    report.update(_git_state(main, report["parts"], opts))
    if main.role == "master":
        report["broker"] = _broker(main)
    else:
        report["beacons"] = _beacons(main, opts)
    for syndic in syndics:
        report["syndic"] = _of_daemon(syndic, opts)
    plain: Status = _presentable(report)
    return plain


def _of_daemon(found: Sighting, opts: config.Opts) -> Status:
    if found.is_running:
        parts = _parts_of_running(found, opts)
        versions = found.record.get("versions") or daemon.versions(with_libraries=False)
    else:
        # All that there is to tell is what a command such as salt-call runs.
        parts = _monitoring.check_parts(opts)
        versions = daemon.versions(with_libraries=bool(_monitoring.wanted(opts)))
    process = {key: found.record.get(key) for key in ("pid", "started")}
    return {
        "daemon": {"role": found.role, "state": found.state, **process},
        "versions": versions,
        "parts": parts,
        "client": found.client(),
    }


def _parts_of_running(found: Sighting, opts: config.Opts) -> _monitoring.Parts:
    if "versions" not in found.record and _monitoring.wanted(opts):
        _hooks.check(parts.MONITORING)
        if parts.obstacle(parts.MONITORING):
            # The daemon may be unable to leave a record. It runs the same code as this process.
            return _monitoring.check_parts(opts, found.role)
    states = found.parts()
    for part, it in states.items():
        # A daemon that an earlier version started has not recorded this.
        if "serving" not in it:
            is_on = it["state"] == "on"
            it.update(_monitoring.running(part, found.role, opts) if is_on else {"serving": False})
    return states


def _git_state(found: Sighting, states: _monitoring.Parts, opts: config.Opts) -> Status:
    is_on = any(states[part]["state"] == "on" for part in ("git_locks", _git.PART))
    can_judge = is_on and parts.native_fault() is None
    ours, of_stock = [], []
    if can_judge and found.is_running:
        ours, of_stock = (found.record.get(key, []) for key in ("remotes", "stock_remotes"))
    elif can_judge:
        ours, of_stock = health.configured(opts), stock_remotes.configured(opts)
    remotes = health.describe(opts, ours)
    described = [*map(_remote, remotes), *stock_remotes.describe(opts, of_stock)]
    return {
        "remotes": redaction.apply(described, opts),
        "locks": redaction.apply(locks.find(opts, remotes, can_judge=can_judge), opts),
    }


def _remote(remote: health.RemoteHealth) -> Status:
    described = {**remote._asdict(), "provider": _git.NAME}
    described["duration_seconds"] = described.pop("duration")
    return described


def _beacons(minion: Sighting, opts: config.Opts) -> Status:
    beacons: Status = minion.read(daemon.beacons_record(opts)).get("beacons", {})
    for beacon in beacons.values():
        if "watches" in beacon:
            beacon["watch_limit"] = limits.inotify_limit("watches")
    return beacons


def _broker(master: Sighting) -> Status:
    record = master.read("broker")
    if not record:
        return {}
    if not procfs.is_alive(record["pid"], record["identity"]):
        return {"state": "dead", "pid": record["pid"]}
    if time.monotonic() - record["uptime"] > _BROKER_SILENCE:
        return {"state": "stalled", "pid": record["pid"]}
    return {"state": "running", "pid": record["pid"], **record["statistics"]}


def _presentable(value: Any, key: str = "") -> Any:
    """Return `value` with times as text, short fractions, and only text that Salt can send."""
    if isinstance(value, dict):
        return {_presentable(name): _presentable(it, name) for name, it in value.items()}
    if isinstance(value, list):
        return [_presentable(it) for it in value]
    if isinstance(value, float) and key in _TIMES:
        return datetime.fromtimestamp(int(value), timezone.utc).isoformat()
    if isinstance(value, float):
        return round(value, 3)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def unix_time(shown: str) -> int:
    """Read a time of the status."""
    return int(datetime.fromisoformat(shown).timestamp())
