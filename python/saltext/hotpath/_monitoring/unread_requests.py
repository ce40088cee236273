"""The doctor's check that the broker can read what the workers can."""

from __future__ import annotations

from collections.abc import Iterator

from saltext.hotpath._monitoring.finding import SERIOUS, Finding
from saltext.hotpath._monitoring.report import Status


def check(status: Status) -> Iterator[Finding]:
    broker = status.get("broker") or {}
    if cause := broker.get("unread_cause"):
        yield Finding(
            SERIOUS,
            "broker_cannot_read",
            f"The request broker could not read {broker['unread_total']} requests that workers "
            f"accepted. Of the latest, {cause}. Such requests are served, but without turns, "
            "worker pools, dropping of abandoned pillars or joining of retries.",
            "If a file is named, let the master's user read it. Otherwise install a "
            "saltext-hotpath that suits this Salt, and restart the master.",
        )
