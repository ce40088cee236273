"""Builds the mapping that ``hotpath.status`` returns. The doctor and the metrics start from it."""

from __future__ import annotations

import time
from datetime import datetime, timezone
from typing import Any

from saltext.hotpath import _git, _monitoring, config
from saltext.hotpath._core import daemon, parts, procfs
from saltext.hotpath._git.health import RemoteHealth
from saltext.hotpath._monitoring import (
    beacon_status,
    daemon_info,
    limits,
    locks,
    pillar_caches,
    recorder,
    redaction,
    remotes,
    slow_pillars,
)
from saltext.hotpath._monitoring.daemon_info import DaemonInfo

Status = dict[str, Any]

#: The broker reports every second. After this many seconds without a report, it counts as stalled.
_BROKER_REPORT_TIMEOUT = 15
#: The keys whose values are Unix times in the status files, and ISO 8601 in the status.
_TIME_KEYS = {
    "started",
    "last_overflow",
    "last_limit_hit",
    "last_restart",
    "last_success",
    "last_error_time",
    "failing_since",
    "ended",
    "since",
}


def status(opts: config.Opts) -> Status:
    """Return the status as an operator sees it."""
    report = collect(opts, daemon_info.find_all(opts))
    for section in daemon_sections(report):
        for state in section["parts"].values():
            state.pop("kind", None)
    return report


def collect(opts: config.Opts, daemons: list[DaemonInfo]) -> Status:
    """Return the status, with the ``kind`` of each stand-down, which only the doctor needs."""
    main, *syndics = daemons
    if daemon.current and main.summary is daemon.current.summary:
        # This is a job of the daemon, so it can check the seams that the daemon has not imported
        # yet. Any problem that it finds is recorded in the daemon's status files.
        _monitoring.check_parts(opts)
    report = _daemon_section(main, opts)
    report.update(_git_sections(main, report["parts"], opts))
    if main.role == "master":
        report["broker"] = _broker(main)
        report["pillar"] = pillar_caches.describe(main)
        report["events"] = main.read("events")
    else:
        report["beacons"] = _beacons(main, opts)
    slow_pillars.add_to(report, main)
    for syndic in syndics:
        report["syndic"] = _daemon_section(syndic, opts)
    formatted: Status = _format_values(report)
    return formatted


def daemon_sections(report: Status) -> list[Status]:
    """Return the mappings that describe a daemon: the status itself, and any ``syndic`` in it."""
    return [report, report["syndic"]] if "syndic" in report else [report]


def unix_time(shown: str) -> int:
    """Parse a time as the status shows it."""
    return int(datetime.fromisoformat(shown).timestamp())


def _daemon_section(info: DaemonInfo, opts: config.Opts) -> Status:
    if info.is_running:
        states = _running_part_states(info, opts)
        versions = info.summary.get("versions") or recorder.versions(with_libraries=False)
    else:
        # With no daemon, describe the command that is asking, such as salt-call.
        states = _monitoring.check_parts(opts)
        versions = recorder.versions(with_libraries=bool(_monitoring.requested_parts(opts)))
    process = {key: info.summary.get(key) for key in ("pid", "started")}
    return {
        "daemon": {"role": info.role, "state": info.state, **process},
        "versions": versions,
        "parts": states,
        "client": info.request_counters(),
    }


def _running_part_states(info: DaemonInfo, opts: config.Opts) -> _monitoring.PartStates:
    if not info.is_recording and _monitoring.requested_parts(opts):
        parts.seam_checker.import_seams(parts.MONITORING)
        if parts.obstacle(parts.MONITORING):
            # The daemon may have no status files because monitoring stood down in it. It runs the
            # same code as this process, so check the parts here.
            return _monitoring.check_parts(opts, info.role)
    states = info.part_states()
    for part, state in states.items():
        # A daemon of an earlier release has not recorded this key.
        if "serving" not in state:
            is_on = state["state"] == "on"
            state.update(
                _monitoring.on_state(part, info.role, opts) if is_on else {"serving": False}
            )
    return states


def _git_sections(info: DaemonInfo, states: _monitoring.PartStates, opts: config.Opts) -> Status:
    is_on = any(states[part]["state"] == "on" for part in ("git_locks", _git.PART))
    has_native = is_on and parts.native_error() is None
    healths = []
    if has_native:
        healths = remotes.describe(opts, info.summary if info.is_running else remotes.listing(opts))
    ours = [remote for remote in healths if remote.provider == _git.NAME]
    return {
        "remotes": redaction.apply(map(_remote, healths), opts),
        "locks": redaction.apply(locks.find(opts, ours, has_native=has_native), opts),
    }


def _remote(remote: RemoteHealth) -> Status:
    described = remote._asdict()
    described["duration_seconds"] = described.pop("duration")
    del described["stock_locks"]
    return described


def _beacons(minion: DaemonInfo, opts: config.Opts) -> Status:
    beacons: Status = minion.read(daemon.beacons_record(opts)).get("beacons", {})
    beacons = beacon_status.completed(beacons, minion, opts)
    for beacon in beacons.values():
        if "watches" in beacon:
            beacon["watch_limit"] = limits.inotify_limit("watches")
    return beacons


def _broker(master: DaemonInfo) -> Status:
    latest = master.read("broker")
    if not latest:
        return {}
    if not procfs.is_alive(latest["pid"], latest["identity"]):
        return {"state": "dead", "pid": latest["pid"]}
    # ``uptime`` is the monotonic clock at the time of the report.
    if time.monotonic() - latest["uptime"] > _BROKER_REPORT_TIMEOUT:
        return {"state": "stalled", "pid": latest["pid"]}
    return {"state": "running", "pid": latest["pid"], **latest["statistics"]}


def _format_values(value: Any, key: str = "") -> Any:
    """Return a deep copy with times as text, floats rounded, and strings that are valid UTF-8."""
    if isinstance(value, dict):
        return {_format_values(name): _format_values(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_format_values(item) for item in value]
    if isinstance(value, float) and key in _TIME_KEYS:
        return datetime.fromtimestamp(int(value), timezone.utc).isoformat()
    if isinstance(value, float):
        return round(value, 3)
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
