"""One thing that the doctor has to say."""

from __future__ import annotations

from typing import NamedTuple

SERIOUS, WARNING, INFO = SEVERITIES = ("serious", "warning", "info")


class Finding(NamedTuple):
    severity: str
    #: Names the kind of finding, for programs.
    check: str
    message: str
    fix: str


def nearness(
    used: float, limit: float, *, warning: float = 0.8, serious: float = 0.95
) -> str | None:
    """Return the severity of having `used` so much of `limit`, if it has one."""
    return SERIOUS if used >= serious * limit else WARNING if used >= warning * limit else None
