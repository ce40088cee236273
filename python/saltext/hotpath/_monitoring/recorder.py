"""Records a daemon's start, its parts and its clean exit in status files. `daemon_info` reads them.

Every daemon imports this module, so whatever only a daemon with a part on needs is imported late.
"""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import salt.config
import salt.version

from saltext.hotpath import _monitoring, config
from saltext.hotpath._core import daemon, parts, store

#: The memory-mapped file in which a daemon and its jobs count their requests.
COUNTERS_FILE = "client"


class Recorder(daemon.Daemon):
    """A daemon that writes no file until a part is on, or until a beacon of ours publishes."""

    def __init__(self, role: str, opts: config.Opts) -> None:
        super().__init__(role)
        self._opts = opts
        self._is_recording = False
        self.summary["parts"] = _monitoring.known_states(opts, role)

    def start_recording(self) -> None:
        """Create the status folder, and complete the summary that ``daemon.json`` will hold."""
        self._is_recording = True
        parts.listeners.append(self._record_part_change)
        parts.log_eagerly(parts.MONITORING)
        with daemon.logging_errors():
            from saltext.hotpath._core import saved_config

            self.summary["versions"] = versions(with_libraries=True)
            opts = self._opts
            if self.role == "syndic":
                # A syndic's folder is in its master's sock_dir. Despite its name, this option
                # holds the path of the master's config.
                opts = salt.config.master_config(opts["_minion_conf_file"])
            self._create_folder(opts)
            # These two can stand down without being turned on: `beacons` is reviewed as soon as a
            # beacon names one of our modules.
            for part in ("beacons", parts.MONITORING):
                self._record_part_change(part)
            with contextlib.suppress(saved_config.UnreadableError):
                self.summary["config"] = vars(saved_config.digests(opts))
            is_masterless = self.role == "minion" and opts.get("file_client") == "local"
            if self.role == "master" or is_masterless:
                from saltext.hotpath._monitoring import remotes

                self.summary.update(remotes.listing(opts))

    def publish(self, name: str, content: Mapping[str, Any]) -> None:
        if not self._is_recording:
            self.start_recording()
            super().publish("daemon", self.summary)
        super().publish(name, content)

    def set_stopped(self, is_stopped: bool) -> None:
        """Record whether the main loop has ended cleanly, which tells ``stopped`` from ``dead``."""
        self.summary["stopped"] = is_stopped
        if self._is_recording:
            self.publish("daemon", self.summary)

    def _create_folder(self, opts: config.Opts) -> None:
        self.folder = store.folder(opts["sock_dir"], self.role, opts.get("id"))
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.role == "master":
            from saltext.hotpath._core import alerts

            alerts.spool(opts).mkdir(mode=0o700, exist_ok=True)
        # Start a new file: an orphaned child of the previous daemon may still write to the old one.
        (self.folder / COUNTERS_FILE).unlink(missing_ok=True)
        if self.summary["parts"]["request_client"]["state"] == "on":
            from saltext.hotpath._native import share_request_counters

            share_request_counters(self.folder / COUNTERS_FILE)

    def _record_part_change(self, part: str) -> None:
        """Record a late stand-down, or newly found unreviewed code.

        Each has a file of its own, since any of the daemon's processes may be the one to find it.
        """
        states = self.summary["parts"]
        is_on = part not in states or states[part]["state"] == "on"
        if is_on and (reason := parts.obstacle(part, self._opts)):
            kind = parts.obstacle_kind(part)
            states[part] = {**states.get(part, {}), **_monitoring.stood_down_state(reason, kind)}
            self.publish(f"stood-down-{part}", {"reason": reason, "kind": kind})
        if (names := parts.unreviewed(part)) and names != states[part].get("unreviewed"):
            states[part]["unreviewed"] = names
            self.publish(f"unreviewed-{part}", {"names": names})


@contextlib.contextmanager
def running(role: str, opts: config.Opts) -> Iterator[None]:
    """Register this process as the daemon, and record a clean exit.

    A minion that has lost all its masters enters this again, in the same process.
    """
    recorder = daemon.current
    if not isinstance(recorder, Recorder) or recorder.pid != os.getpid():
        recorder = daemon.current = Recorder(role, opts)
        if _monitoring.requested_parts(opts):
            if role == "master":
                # Only on a master: importing every hooked Salt module would cost a minion memory.
                recorder.summary["parts"] = _monitoring.check_parts(opts, role)
            recorder.start_recording()
    recorder.set_stopped(False)
    try:
        yield
    except (SystemExit, KeyboardInterrupt):
        _record_clean_exit(recorder)
        raise
    _record_clean_exit(recorder)


def _record_clean_exit(recorder: Recorder) -> None:
    # A forked child may unwind through the daemon's main loop too.
    if recorder.pid == os.getpid():
        recorder.set_stopped(True)


def versions(*, with_libraries: bool) -> dict[str, Any]:
    """Return the versions that this process sees. `with_libraries` loads the native module."""
    found: dict[str, Any] = {
        "hotpath": installed_version(),
        "salt": salt.version.__version__,
        "libraries": {},
    }
    if with_libraries and parts.native_error() is None:
        from saltext.hotpath import _native

        found["libraries"] = _native.library_versions()
    return found


def installed_version() -> str | None:
    """Return the version of this package that is on disk now."""
    try:
        metadata = importlib.metadata.distribution("saltext-hotpath").read_text("METADATA")
    except (importlib.metadata.PackageNotFoundError, OSError, ValueError):
        return None
    # `importlib.metadata.version` is slow: it parses the whole file, README included, as an email.
    match = re.search(r"^Version: *(\S+)", metadata or "", re.MULTILINE)
    return match[1] if match else None
