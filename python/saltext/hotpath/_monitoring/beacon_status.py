"""Adds to the status of a minion's beacons what is wrong with each, and which paths are missing."""

from __future__ import annotations

import glob
import os
import threading
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import daemon, redact
from saltext.hotpath._monitoring.daemon_info import DaemonInfo

#: How many seconds the search for missing paths may take. A path may be on a mount that hangs.
_SEARCH_TIMEOUT = 5


def completed(running: dict[str, Any], minion: DaemonInfo, opts: config.Opts) -> dict[str, Any]:
    """Return an entry for each configured beacon. `running` has the registry's entries."""
    beacons: dict[str, Any] = minion.read(daemon.beacon_health_record(opts)).get("beacons", {})
    for name, entry in running.items():
        health = beacons.get(name, {})
        beacons[name] = {**entry, **health, "error": health.get("error") or entry.get("error")}
    for beacon in beacons.values():
        for key in ("invalid", "error"):
            beacon[key] = redact.text(beacon[key]) if beacon.get(key) else None
    _find_missing_paths([b for b in beacons.values() if "paths" in b and not b.get("stalled")])
    return beacons


def _find_missing_paths(beacons: list[dict[str, Any]]) -> None:
    """Give each of `beacons` those of its paths that are known not to exist once the time is up."""
    found: list[list[str]] = [[] for _ in beacons]

    def search() -> None:
        for beacon, missing in zip(beacons, found):
            # Only our inotify beacon, which has watches, expands wildcards.
            has_wildcards = "watches" in beacon
            missing += [path for path in beacon["paths"] if _is_missing(path, has_wildcards)]

    if beacons:
        thread = threading.Thread(target=search, name="hotpath-paths", daemon=True)
        thread.start()
        thread.join(_SEARCH_TIMEOUT)
    for beacon, missing in zip(beacons, found):
        beacon["missing_paths"] = list(missing)


def _is_missing(path: str, has_wildcards: bool) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        # A dangling link matches its own name.
        return not has_wildcards or next(glob.iglob(path), path) == path
    except (OSError, ValueError):
        pass  # This user may not be allowed to look.
    return False
