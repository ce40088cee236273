"""Runs the checks of ``hotpath.doctor``, which are in the ``*_checks`` modules and `rollback`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._monitoring import (
    beacon_checks,
    broker_checks,
    config_checks,
    daemon_info,
    event_checks,
    install_checks,
    limit_checks,
    report,
    signature_checks,
    status_checks,
    text,
)
from saltext.hotpath._monitoring.daemon_info import DaemonInfo
from saltext.hotpath._monitoring.finding import SERIOUS, SEVERITIES, Finding, verdict
from saltext.hotpath._monitoring.report import Status


def examine(
    opts: config.Opts,
    pillar: config.Opts,
    *,
    rollback: object = False,
    load_failure: tuple[str, str] | None = None,
    with_summary: bool = False,
) -> dict[str, Any]:
    """Return the ``findings``, worst first, and the ``retcode`` with which ``salt-run`` exits.

    With `rollback`, check only whether stock Salt could take over. `load_failure` is the message
    and the fix, if the package could not install its hooks in this process. `with_summary` adds a
    ``summary`` of the daemon's health and of what was checked, which reads well in any outputter.
    """
    if is_rollback(rollback):
        from saltext.hotpath._monitoring import rollback as rollback_checks

        return _result(list(rollback_checks.findings(opts, pillar)))
    daemons = daemon_info.find_all(opts)
    status = report.collect(opts, daemons)
    findings = list(_health_findings(opts, pillar, daemons, status, load_failure))
    summary = f"{verdict(findings)} Checked {', '.join(_subjects(status))}."
    return {**_result(findings), "summary": summary} if with_summary else _result(findings)


def is_rollback(argument: object) -> bool:
    """Read the argument ``rollback``, which may be a boolean in quotes."""
    return bool(argument) and config.as_bool(argument) is not False


def checks_of_status(opts: config.Opts, status: Status) -> Iterator[Iterator[Finding]]:
    """Yield the checks that need only a status, which may be another host's. Each is yet to run."""
    for section in report.daemon_sections(status):
        yield status_checks.daemon(opts, section)
    yield beacon_checks.findings(status)
    yield status_checks.beacons(status)
    yield status_checks.remotes(status)
    yield signature_checks.remotes(status)
    yield status_checks.locks(status)
    yield broker_checks.broker(opts, status)
    yield broker_checks.unread_requests(status)
    yield broker_checks.slow_requests(opts, status)
    yield event_checks.slow_listeners(status)


def _result(findings: list[Finding]) -> dict[str, Any]:
    findings = sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))
    return {
        # A master without this package prints these with Salt's outputter, which passes control
        # characters on.
        "findings": [dict(zip(Finding._fields, map(text.printable, one))) for one in findings],
        "retcode": int(any(finding.severity == SERIOUS for finding in findings)),
    }


def _health_findings(
    opts: config.Opts,
    pillar: config.Opts,
    daemons: list[DaemonInfo],
    status: Status,
    load_failure: tuple[str, str] | None,
) -> Iterator[Finding]:
    yield from install_checks.files(daemons, load_failure)
    for check in checks_of_status(opts, status):
        yield from check
    yield from config_checks.saved(opts, daemons)
    yield from config_checks.pillar(opts, pillar)
    yield from config_checks.idle_parts(opts, status)
    yield from beacon_checks.shape(opts, pillar)
    yield from signature_checks.providers(opts, status)
    for section in report.daemon_sections(status):
        yield from limit_checks.descriptors(section)
    if status.get("beacons") or opts.get("beacons") or "beacons" in pillar:
        yield from limit_checks.inotify()
    yield from config_checks.known_stock_bugs(opts, status)


def _subjects(status: Status) -> Iterator[str]:
    """Name what the checks had to look at."""
    yield from ("install", "config", "daemon")
    if "syndic" in status:
        yield "syndic"
    if parts_on := sum(part["state"] != "off" for part in status["parts"].values()):
        yield text.count(parts_on, "part")
    if status.get("beacons"):
        yield text.count(len(status["beacons"]), "beacon")
    if status["remotes"]:
        yield from (text.count(len(status["remotes"]), "remote"), "locks")
    if status.get("broker"):
        yield "broker"
    if status.get("events"):
        yield "event bus"
    if status["daemon"]["state"] == "running":
        yield "limits"
