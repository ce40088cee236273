"""Runs the checks of ``hotpath.doctor``, which are in the ``*_checks`` modules and `rollback`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._monitoring import (
    config_checks,
    daemon_info,
    event_checks,
    install_checks,
    limit_checks,
    report,
    signature_checks,
    status_checks,
)
from saltext.hotpath._monitoring.finding import SERIOUS, SEVERITIES, Finding


def examine(
    opts: config.Opts,
    pillar: config.Opts,
    *,
    rollback: object = False,
    load_failure: tuple[str, str] | None = None,
) -> dict[str, Any]:
    """Return the ``findings``, worst first, and the ``retcode`` with which ``salt-run`` exits.

    With `rollback`, check only whether stock Salt could take over. `load_failure` is the message
    and the fix, if the package could not install its hooks in this process.
    """
    if rollback and config.as_bool(rollback) is not False:
        from saltext.hotpath._monitoring import rollback as rollback_checks

        unsorted = rollback_checks.findings(opts, pillar)
    else:
        unsorted = _health_findings(opts, pillar, load_failure)
    findings = sorted(unsorted, key=lambda finding: SEVERITIES.index(finding.severity))
    return {
        "findings": [finding._asdict() for finding in findings],
        "retcode": int(any(finding.severity == SERIOUS for finding in findings)),
    }


def _health_findings(
    opts: config.Opts, pillar: config.Opts, load_failure: tuple[str, str] | None
) -> Iterator[Finding]:
    daemons = daemon_info.find_all(opts)
    yield from install_checks.files(daemons, load_failure)
    status = report.collect(opts, daemons)
    for section in report.daemon_sections(status):
        yield from status_checks.daemon(opts, section)
    yield from config_checks.saved(opts, daemons)
    yield from config_checks.pillar(opts, pillar)
    yield from config_checks.idle_parts(opts, status)
    yield from status_checks.beacons(status)
    yield from status_checks.remotes(status)
    yield from signature_checks.remotes(status)
    yield from signature_checks.providers(opts, status)
    yield from status_checks.locks(status)
    yield from status_checks.broker(opts, status)
    yield from status_checks.unread_requests(status)
    yield from event_checks.slow_listeners(status)
    for section in report.daemon_sections(status):
        yield from limit_checks.descriptors(section)
    if status.get("beacons") or opts.get("beacons") or "beacons" in pillar:
        yield from limit_checks.inotify()
    yield from config_checks.known_stock_bugs(status)
