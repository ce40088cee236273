"""`Finding`: one problem that the doctor reports, with its fix."""

from __future__ import annotations

from typing import NamedTuple

SERIOUS, WARNING, INFO = SEVERITIES = ("serious", "warning", "info")


class Finding(NamedTuple):
    severity: str
    #: The name of the check, which programs match on. ``docs/monitoring.md`` lists them.
    check: str
    message: str
    fix: str


def usage_severity(
    used: float, limit: float, *, warning: float = 0.8, serious: float = 0.95
) -> str | None:
    """Return the severity of using that much of `limit`, or None. The thresholds are fractions."""
    return SERIOUS if used >= serious * limit else WARNING if used >= warning * limit else None
