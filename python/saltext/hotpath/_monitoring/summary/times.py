"""Turns the status's ISO 8601 times into ages, by the clock of the host that shows them."""

from __future__ import annotations

import re
import time

from saltext.hotpath._monitoring import text
from saltext.hotpath._monitoring.report import unix_time

_IN_A_SENTENCE = re.compile(r"\b(at |since )?(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00)")


def since(shown: str) -> str:
    return text.age(time.time() - unix_time(shown))


def ago(shown: str | None) -> str | None:
    return f"{since(shown)} ago" if shown else None


def as_ages(sentence: str) -> str:
    """Rewrite "at <time>" as "3 min ago", and "since <time>" as "for 3 min"."""

    def reword(found: re.Match[str]) -> str:
        try:
            return f"for {since(found[2])}" if found[1] == "since " else f"{since(found[2])} ago"
        except ValueError:  # A remote's error may hold anything.
            return found[0]

    return _IN_A_SENTENCE.sub(reword, sentence)
