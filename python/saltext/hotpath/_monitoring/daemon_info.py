"""Finds a daemon from any process, and reads its status files. Nothing here writes."""

from __future__ import annotations

import contextlib
import struct
from dataclasses import dataclass, field
from pathlib import Path

from saltext.hotpath import _monitoring, config
from saltext.hotpath._core import daemon, parts, procfs, store
from saltext.hotpath._monitoring.recorder import COUNTERS_FILE

#: The version of the counters' file, which ``src/request/client/counters.rs`` writes.
_COUNTERS_FORMAT = 1
#: The version, and then each of `_COUNTER_NAMES`.
_COUNTERS_LAYOUT = struct.Struct("=5Q")
_COUNTER_NAMES = ("requests", "replies", "timeouts", "reconnects")
#: By how many seconds the clock may have been adjusted since a pidfile was written.
_MAX_CLOCK_STEP = 60


@dataclass(frozen=True)
class DaemonInfo:
    """What was found of one daemon, running or not."""

    role: str
    #: ``running``, ``dead``, ``stopped``, ``not running`` or ``unknown``.
    state: str
    folder: Path
    #: The content of ``daemon.json``, or what a pidfile tells.
    summary: store.JsonObject = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.state == "running"

    @property
    def is_recording(self) -> bool:
        """Whether the daemon writes status files. With every part off, it does not."""
        return "versions" in self.summary

    def read(self, name: str) -> store.JsonObject:
        """Return the content of a status file, which is empty unless the live daemon wrote it."""
        if not (self.is_running and self.is_recording):
            return {}
        content = store.read(self.folder / f"{name}.json") or {}
        return content if content.pop("daemon", None) == self.summary["identity"] else {}

    def part_states(self) -> _monitoring.PartStates:
        """Return a running daemon's parts, with the changes that its processes recorded later."""
        states = {part: dict(state) for part, state in self.summary["parts"].items()}
        for part in (*config.PARTS, parts.MONITORING):
            if change := self.read(f"stood-down-{part}"):
                stood_down = _monitoring.stood_down_state(change["reason"], change.get("kind"))
                states.setdefault(part, {}).update(stood_down)
            if change := self.read(f"unreviewed-{part}"):
                states[part]["unreviewed"] = change["names"]
        return states

    def request_counters(self) -> dict[str, int]:
        """Return the request client's counters, or nothing unless that part is running."""
        if self.is_running and self.part_states()["request_client"]["state"] == "on":
            with contextlib.suppress(OSError, struct.error):
                content = (self.folder / COUNTERS_FILE).read_bytes()
                version, *counts = _COUNTERS_LAYOUT.unpack(content)
                return dict(zip(_COUNTER_NAMES, counts)) if version == _COUNTERS_FORMAT else {}
        return {}


def find_all(opts: config.Opts) -> list[DaemonInfo]:
    """Return the daemon that `opts` belongs to, and then any syndic that runs beside it."""
    if opts.get("__role") != "master":
        return [find("minion", opts)]
    master, syndic = find("master", opts), find("syndic", opts)
    has_syndic = syndic.is_running or (syndic.summary and opts.get("syndic_master"))
    return [master, syndic] if has_syndic else [master]


def find(role: str, opts: config.Opts) -> DaemonInfo:
    """Look for the daemon that has `opts`, or had them before the config was edited."""
    folder = store.folder(opts["sock_dir"], role, opts.get("id"))
    own = daemon.current
    # This process may be a child that has outlived its daemon.
    if own and own.role == role and procfs.is_alive(own.pid, own.summary["identity"]):
        return DaemonInfo(role, "running", own.folder or folder, own.summary)
    try:
        summary = store.read(folder / "daemon.json")
    except OSError:
        return DaemonInfo(role, "unknown", folder)
    if summary and procfs.is_alive(summary["pid"], summary["identity"]):
        return DaemonInfo(role, "running", folder, summary)
    if role != "syndic" and (from_pidfile := _summary_from_pidfile(opts)):
        return DaemonInfo(role, "running", folder, from_pidfile)
    if summary:
        return DaemonInfo(role, "stopped" if summary["stopped"] else "dead", folder, summary)
    return DaemonInfo(role, "not running", folder)


def _summary_from_pidfile(opts: config.Opts) -> store.JsonObject | None:
    """Find a daemon that has every part off, and so writes no status files."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        pidfile = Path(opts["pidfile"])
        pid = int(pidfile.read_text())
        started = procfs.start_time(pid)
        # A process that started after the pidfile was written has merely reused the pid.
        if started is not None and (
            started < pidfile.stat().st_mtime + _MAX_CLOCK_STEP and procfs.runs_salt(pid)
        ):
            return {"pid": pid, "started": started, "parts": _monitoring.known_states({})}
    return None
