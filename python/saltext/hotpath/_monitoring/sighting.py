"""Finds a daemon from any process, and reads its records. Nothing here writes."""

from __future__ import annotations

import contextlib
import struct
from dataclasses import dataclass, field
from pathlib import Path

from saltext.hotpath import _monitoring, config
from saltext.hotpath._core import daemon, parts, procfs, store

_COUNTERS = ("requests", "replies", "timeouts", "reconnects")
_COUNTERS_LAYOUT = struct.Struct("=5Q")
#: How far the clock may have been set since a pidfile was written.
_CLOCK_SLACK = 60


@dataclass(frozen=True)
class Sighting:
    role: str
    #: ``running``, ``dead``, ``stopped``, ``not running`` or ``unknown``.
    state: str
    folder: Path
    record: store.Record = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        return self.state == "running"

    def read(self, name: str) -> store.Record:
        """Return one of its records, which is empty unless the living daemon left it."""
        if not (self.is_running and "versions" in self.record):
            return {}
        record = store.read(self.folder / f"{name}.json") or {}
        return record if record.pop("daemon", None) == self.record["identity"] else {}

    def parts(self) -> _monitoring.Parts:
        """Return the parts of a running daemon, in any of whose processes one may stand down."""
        states = {part: dict(it) for part, it in self.record["parts"].items()}
        for part in (*config.PARTS, parts.MONITORING):
            if late := self.read(f"stood-down-{part}"):
                states.setdefault(part, {}).update(
                    _monitoring.not_running("stood down", late["reason"])
                )
            if late := self.read(f"unreviewed-{part}"):
                states[part]["unreviewed"] = late["names"]
        return states

    def client(self) -> dict[str, int]:
        if self.is_running and self.parts()["request_client"]["state"] == "on":
            with contextlib.suppress(OSError, struct.error):
                mark, *counts = _COUNTERS_LAYOUT.unpack(
                    (self.folder / daemon.COUNTERS).read_bytes()
                )
                return dict(zip(_COUNTERS, counts)) if mark == store.FORMAT else {}
        return {}


def find(role: str, opts: config.Opts) -> Sighting:
    """Look for the daemon that has `opts`, or had them before the config was edited."""
    folder = store.folder(opts["sock_dir"], role, opts.get("id"))
    own = daemon.current
    # A daemon's children can outlive it.
    if own and own.role == role and procfs.is_alive(own.pid, own.record["identity"]):
        return Sighting(role, "running", own.folder or folder, own.record)
    try:
        record = store.read(folder / "daemon.json")
    except OSError:
        return Sighting(role, "unknown", folder)
    if record and procfs.is_alive(record["pid"], record["identity"]):
        return Sighting(role, "running", folder, record)
    if role != "syndic" and (silent := _by_pidfile(opts)):
        return Sighting(role, "running", folder, silent)
    if record:
        return Sighting(role, "stopped" if record["stopped"] else "dead", folder, record)
    return Sighting(role, "not running", folder)


def _by_pidfile(opts: config.Opts) -> store.Record | None:
    """A daemon with no part on leaves no record."""
    with contextlib.suppress(KeyError, OSError, ValueError):
        pidfile = Path(opts["pidfile"])
        pid = int(pidfile.read_text())
        started = procfs.start_time(pid)
        # A process that began after the file was written only happens to have that pid.
        if started is not None and (
            started < pidfile.stat().st_mtime + _CLOCK_SLACK and procfs.runs_salt(pid)
        ):
            return {"pid": pid, "started": started, "parts": _monitoring.parts_so_far({})}
    return None
