"""The status's ``pillar``: the sum of the counters that the master's workers publish."""

from __future__ import annotations

from typing import Any

from saltext.hotpath._monitoring.daemon_info import DaemonInfo
from saltext.hotpath._pillar import report, scope


def describe(master: DaemonInfo) -> dict[str, Any]:
    """Return the counters of each cache, or nothing unless the part is running."""
    if not master.is_running or master.part_states().get(scope.PART, {}).get("state") != "on":
        return {}
    files = master.folder.glob(f"{report.PREFIX}*.json")
    return {"caches": report.total(master.read(file.stem) for file in files)}
