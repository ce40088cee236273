"""Runs every check of ``hotpath.doctor``. Those of the kernel's limits are here."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import procfs
from saltext.hotpath._monitoring import (
    config_checks,
    limits,
    report,
    status_checks,
    unread_requests,
)
from saltext.hotpath._monitoring.finding import SERIOUS, SEVERITIES, Finding, nearness
from saltext.hotpath._monitoring.report import Status


def examine(opts: config.Opts, pillar: config.Opts) -> dict[str, Any]:
    """Return the ``findings``, worst first, and the ``retcode`` by which ``salt-run`` exits."""
    sightings = report.look(opts)
    status = report.status(opts, sightings)
    daemons = [status, status["syndic"]] if "syndic" in status else [status]
    findings = [
        *(finding for it in daemons for finding in status_checks.daemon(opts, it)),
        *config_checks.saved(opts, sightings),
        *config_checks.pillar(opts, pillar),
        *config_checks.idle_parts(opts, status),
        *status_checks.beacons(status),
        *status_checks.remotes(status),
        *status_checks.locks(status),
        *status_checks.broker(opts, status),
        *unread_requests.check(status),
        *(finding for it in daemons for finding in _descriptors(it)),
        *(
            _inotify()
            if status.get("beacons") or opts.get("beacons") or "beacons" in pillar
            else ()
        ),
        *config_checks.stock_faults(status),
    ]
    findings.sort(key=lambda it: SEVERITIES.index(it.severity))
    return {
        "findings": [finding._asdict() for finding in findings],
        "retcode": int(any(finding.severity == SERIOUS for finding in findings)),
    }


def _descriptors(status: Status) -> Iterator[Finding]:
    """Judge the process of the daemon that is nearest to its limit."""
    daemon = status["daemon"]
    pids = procfs.family(daemon["pid"]) if daemon["state"] == "running" else []
    usages = [(usage, pid) for pid in pids if (usage := limits.descriptors(pid))]
    if not usages:
        return
    (used, limit), pid = max(usages, key=lambda it: it[0].used / max(it[0].limit, 1))
    if severity := nearness(used, limit):
        yield Finding(
            severity,
            "descriptor_limit",
            f"Process {pid} of the {daemon['role']} has {used} open descriptors, of {limit}.",
            "Raise LimitNOFILE in its service unit, and max_open_files on a master; restart.",
        )


def _inotify() -> Iterator[Finding]:
    for what, (used, limit) in limits.inotify_usage().items():
        if severity := nearness(used, limit):
            yield Finding(
                severity,
                "inotify_limit",
                f"The minion's user has {used} inotify {what}, and may have {limit}.",
                f"Raise the sysctl fs.inotify.max_user_{what}.",
            )
