"""`Finding`: one problem that the doctor reports, with its fix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from saltext.hotpath._monitoring import text

SERIOUS, WARNING, INFO = SEVERITIES = ("serious", "warning", "info")


class Finding(NamedTuple):
    severity: str
    #: The name of the check, which programs match on. ``docs/monitoring.md`` lists them.
    check: str
    message: str
    fix: str


def verdict(findings: Iterable[Finding]) -> str:
    """Sum the findings up in a sentence, such as "1 serious problem, 2 warnings."."""
    counts = Counter(finding.severity for finding in findings)
    serious, notes = counts.pop(SERIOUS, 0), counts.pop(INFO, 0)
    numbers = {"serious problem": serious, "warning": sum(counts.values()), "note": notes}
    listed = ", ".join(text.count(number, noun) for noun, number in numbers.items() if number)
    if serious or counts:
        return f"{listed}."
    return f"Healthy, with {listed}." if notes else "Healthy."


def usage_severity(
    used: float, limit: float, *, warning: float = 0.8, serious: float = 0.95
) -> str | None:
    """Return the severity of using that much of `limit`, or None. The thresholds are fractions."""
    return SERIOUS if used >= serious * limit else WARNING if used >= warning * limit else None
