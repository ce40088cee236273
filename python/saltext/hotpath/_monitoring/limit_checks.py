"""The doctor's checks of the kernel's limits on open files and on inotify."""

from __future__ import annotations

from collections.abc import Iterator

from saltext.hotpath._core import procfs
from saltext.hotpath._monitoring import limits
from saltext.hotpath._monitoring.finding import Finding, usage_severity
from saltext.hotpath._monitoring.report import Status


def descriptors(status: Status) -> Iterator[Finding]:
    """Check the one process of the daemon that is nearest to its limit on open files."""
    daemon = status["daemon"]
    pids = procfs.process_tree(daemon["pid"]) if daemon["state"] == "running" else []
    usages = [(usage, pid) for pid in pids if (usage := limits.descriptors(pid))]
    if not usages:
        return
    (used, limit), pid = max(usages, key=lambda pair: pair[0].used / max(pair[0].limit, 1))
    if severity := usage_severity(used, limit):
        yield Finding(
            severity,
            "descriptor_limit",
            f"Process {pid} of the {daemon['role']} has {used} open descriptors, of {limit}.",
            "Raise LimitNOFILE in its service unit, and max_open_files on a master; restart.",
        )


def inotify() -> Iterator[Finding]:
    for resource, (used, limit) in limits.inotify_usage().items():
        if severity := usage_severity(used, limit):
            yield Finding(
                severity,
                "inotify_limit",
                f"The minion's user has {used} inotify {resource}, and may have {limit}.",
                f"Raise the sysctl fs.inotify.max_user_{resource}.",
            )
