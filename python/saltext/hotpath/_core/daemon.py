"""The daemon that this process is, or was forked from, and the records that it leaves."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import salt.config
import salt.version

from saltext.hotpath import _monitoring, config
from saltext.hotpath._core import log_once, parts, procfs, saved_config, store

#: The file in which the request clients count.
COUNTERS = "client"

current: Daemon | None = None


class Daemon:
    def __init__(self, role: str, opts: config.Opts) -> None:
        self.role = role
        self.pid = os.getpid()
        self._opts = opts
        self._is_public = False
        self.folder: Path | None = None
        self.record: store.Record = {
            "pid": self.pid,
            "identity": procfs.identity(self.pid),
            "started": time.time(),
            "stopped": False,
            "parts": _monitoring.parts_so_far(opts, role),
        }

    def go_public(self) -> None:
        """Begin to leave records. Until something of ours runs, a daemon writes nothing."""
        self._is_public = True
        parts.listeners.append(self._note_change)
        parts.announce_part(parts.MONITORING)
        with _reporting_failure():
            self.record["versions"] = versions(with_libraries=True)
            opts = self._opts
            if self.role == "syndic":
                # It reports beside its master, whose config file goes by this odd name.
                opts = salt.config.master_config(opts["_minion_conf_file"])
            self._make_folder(opts)
            # A beacon that names our module has its part reviewed, though the part is off.
            for part in ("beacons", parts.MONITORING):
                self._note_change(part)
            with contextlib.suppress(saved_config.UnreadableError):
                self.record["config"] = vars(saved_config.fingerprint(opts))
            is_masterless = self.role == "minion" and opts.get("file_client") == "local"
            if self.role == "master" or is_masterless:
                self._note_remotes(opts)

    def _note_remotes(self, opts: config.Opts) -> None:
        from saltext.hotpath._git import health
        from saltext.hotpath._monitoring import stock_remotes

        self.record["remotes"] = health.configured(opts)
        self.record["stock_remotes"] = stock_remotes.configured(opts)

    def _make_folder(self, opts: config.Opts) -> None:
        self.folder = store.folder(opts["sock_dir"], self.role, opts.get("id"))
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.role == "master":
            from saltext.hotpath._core import alerts

            alerts.spool(opts).mkdir(mode=0o700, exist_ok=True)
        # An orphan of the last daemon may still count in the old file.
        (self.folder / COUNTERS).unlink(missing_ok=True)
        if self.record["parts"]["request_client"]["state"] == "on":
            from saltext.hotpath._native import share_request_counters

            share_request_counters(self.folder / COUNTERS)

    def publish(self, name: str, record: Mapping[str, Any]) -> None:
        """Leave a record, which counts for as long as the daemon lives. This never raises."""
        if not self._is_public:
            self.go_public()
            self.publish("daemon", self.record)
        if self.folder:
            with _reporting_failure():
                signed = {"daemon": self.record["identity"], **record}
                store.write(self.folder / f"{name}.json", signed)

    def set_stopped(self, is_stopped: bool) -> None:
        self.record["stopped"] = is_stopped
        if self._is_public:
            self.publish("daemon", self.record)

    def _note_change(self, part: str) -> None:
        states = self.record["parts"]
        is_on = part not in states or states[part]["state"] == "on"
        if is_on and (reason := parts.obstacle(part, self._opts)):
            states[part] = {**states.get(part, {}), **_monitoring.not_running("stood down", reason)}
            self.publish(f"stood-down-{part}", {"reason": reason})
        if (names := parts.unreviewed(part)) and names != states[part].get("unreviewed"):
            states[part]["unreviewed"] = names
            self.publish(f"unreviewed-{part}", {"names": names})


@contextlib.contextmanager
def running(role: str, opts: config.Opts) -> Iterator[None]:
    """Be the daemon. A minion that has lost all its masters does this again."""
    global current
    if current is None or current.pid != os.getpid():
        current = Daemon(role, opts)
        if _monitoring.wanted(opts):
            if role == "master":
                # A minion would pay in memory for importing Salt's side of every part.
                current.record["parts"] = _monitoring.check_parts(opts, role)
            current.go_public()
    daemon = current
    daemon.set_stopped(False)
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        _stop(daemon)
        raise
    _stop(daemon)


def _stop(daemon: Daemon) -> None:
    if daemon.pid == os.getpid():
        daemon.set_stopped(True)


def beacons_record(opts: config.Opts) -> str:
    """Return the name of a minion's record of its beacons. One proxy daemon can be many minions."""
    return f"beacons-{store.digest(opts.get('id'))}"


def versions(*, with_libraries: bool) -> dict[str, Any]:
    """Return those of this process. The libraries' take loading the native module."""
    found: dict[str, Any] = {
        "hotpath": installed_version(),
        "salt": salt.version.__version__,
        "libraries": {},
    }
    if with_libraries and parts.native_fault() is None:
        from saltext.hotpath import _native

        found["libraries"] = _native.library_versions()
    return found


def installed_version() -> str | None:
    try:
        metadata = importlib.metadata.distribution("saltext-hotpath").read_text("METADATA")
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError):
        return None
    # `importlib.metadata.version` would parse all of it, with the README, as an email.
    found = re.search(r"^Version: *(\S+)", metadata or "", re.MULTILINE)
    return found[1] if found else None


@contextlib.contextmanager
def _reporting_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        log_once.warning(f"hotpath.status is incomplete, as the daemon cannot report: {cause}")
