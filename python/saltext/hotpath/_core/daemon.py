"""The Salt daemon that this process is or was forked from, and the writing of its status files.

A part reports its statistics with ``daemon.current.publish``. Monitoring sets `current` when the
daemon's main loop starts, and reads the files. See ``docs/internals/monitoring.md``.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import log_once, procfs, store

#: None in a command such as ``salt-call``.
current: Daemon | None = None


class Daemon:
    """A running master, minion or syndic."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.pid = os.getpid()
        #: The folder of status files. None until the daemon has something to report.
        self.folder: Path | None = None
        #: The content of ``daemon.json``.
        self.summary: store.JsonObject = {
            "pid": self.pid,
            "identity": procfs.identity(self.pid),
            "started": time.time(),
            "stopped": False,
        }

    def publish(self, name: str, content: Mapping[str, Any]) -> None:
        """Write the status file `name`, which is valid while the daemon lives. Never raises."""
        if self.folder:
            with logging_errors():
                owner = {"daemon": self.summary["identity"]}
                store.write(self.folder / f"{name}.json", {**owner, **content})


def beacons_record(opts: config.Opts) -> str:
    """Return the name of a minion's status file of beacons. A proxy can host many minions."""
    return f"beacons-{store.digest(opts.get('id'))}"


def beacon_health_record(opts: config.Opts) -> str:
    """Return the name of the status file that has each configured beacon, and what is wrong."""
    return f"beacon-health-{store.digest(opts.get('id'))}"


@contextlib.contextmanager
def logging_errors() -> Iterator[None]:
    """Turn an exception into one warning: failing to report must not stop the daemon."""
    try:
        yield
    except Exception as error:
        cause = getattr(error, "strerror", None) or repr(error)
        log_once.warning(f"hotpath.status is incomplete, as the daemon cannot report: {cause}")
