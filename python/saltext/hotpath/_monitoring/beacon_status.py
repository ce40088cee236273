"""Adds to the status of a minion's beacons what is wrong with each, and which paths are missing."""

from __future__ import annotations

import glob
import os
import threading
from collections.abc import Iterable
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
    watching = [b for b in beacons.values() if "paths" in b and not b.get("stalled")]
    missing = _missing([path for beacon in watching for path in beacon["paths"]])
    for beacon in watching:
        beacon["missing_paths"] = [path for path in beacon["paths"] if path in missing]
    return beacons


def _missing(paths: Iterable[str]) -> set[str]:
    """Return those of `paths` that are known not to exist once the time is up."""
    found: list[str] = []

    def search() -> None:
        for path in filter(_is_missing, paths):
            found.append(path)

    thread = threading.Thread(target=search, name="hotpath-paths", daemon=True)
    if paths:
        thread.start()
        thread.join(_SEARCH_TIMEOUT)
    return set(found)


def _is_missing(path: str) -> bool:
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return next(glob.iglob(path), path) == path
    except (OSError, ValueError):
        pass  # This user may not be allowed to look.
    return False
