"""The status's ``slow_pillars``: where the time of the master's slow pillar compiles goes."""

from __future__ import annotations

import time
from typing import Any

from saltext.hotpath._core import pillar_times
from saltext.hotpath._monitoring.daemon_info import DaemonInfo

#: The status lists this many of the compiles that ended in this many seconds.
_MAX_ENDED = 10
_RECENT_SECONDS = 900


def add_to(report: dict[str, Any], daemon: DaemonInfo) -> None:
    """List the slow compiles that still run, and then the slowest that have ended."""
    if daemon.role != "master" or report["parts"]["pillar"]["state"] != "on":
        return
    found = pillar_times.compiles(daemon.folder) if daemon.is_running else ()
    compiles = sorted(found, key=lambda each: -each.seconds)
    running = [
        each for each in compiles if not each.ended and each.seconds >= pillar_times.SLOW_SECONDS
    ]
    ended = [each for each in compiles if each.ended and time.time() - each.ended < _RECENT_SECONDS]
    report["slow_pillars"] = [each._asdict() for each in (*running, *ended[:_MAX_ENDED])]
