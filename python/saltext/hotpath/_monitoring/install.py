"""The doctor's view of the install: are its files sound, and can it be rolled back?"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from saltext import hotpath
from saltext.hotpath import _files, config
from saltext.hotpath._monitoring import doctor, report
from saltext.hotpath._monitoring.finding import SERIOUS, SEVERITIES, Finding


def examine(opts: config.Opts, pillar: config.Opts, *, rollback: object = False) -> dict[str, Any]:
    """Return the doctor's verdict: on a roll-back, or on the files and everything else."""
    if rollback and config.as_bool(rollback) is not False:
        from saltext.hotpath._monitoring import rollback as checks

        findings = [it._asdict() for it in checks.findings(opts, pillar)]
    else:
        findings = [it._asdict() for it in _faulty_files(opts)]
        findings += doctor.examine(opts, pillar)["findings"]
    findings.sort(key=lambda it: SEVERITIES.index(it["severity"]))
    return {"findings": findings, "retcode": int(any(it["severity"] == SERIOUS for it in findings))}


def _faulty_files(opts: config.Opts) -> Iterator[Finding]:
    fault = _files.present_fault()
    # The daemon's user may be another than the one who asks.
    of_daemons = [it for found in report.look(opts) if (it := found.read("install"))]
    if fault:
        yield Finding(SERIOUS, "install_faulty", fault.message, fault.fix)
    elif of_daemons:
        yield Finding(SERIOUS, "install_faulty", of_daemons[0]["message"], of_daemons[0]["fix"])
    elif failure := getattr(hotpath, "failure", None):
        yield Finding(SERIOUS, "install_faulty", *failure)
