"""`LogLimit`: a fixed-window limit on how often one kind of message is logged."""

from __future__ import annotations

from dataclasses import dataclass, field

WINDOW_SECONDS = 60
#: How many messages pass in a window, and how many of those may have the same text.
_MAX_PER_WINDOW = 5
_MAX_PER_TEXT = 2


@dataclass
class LogLimit:
    window_end: float = 0
    passed: list[str] = field(default_factory=list)
    #: How many messages were held back. The owner resets it when it logs that number.
    suppressed: int = 0
    #: The latest of those.
    latest: str = ""

    def admits(self, text: str, now: float) -> bool:
        if now >= self.window_end:
            self.window_end, self.passed = now + WINDOW_SECONDS, []
        if len(self.passed) < _MAX_PER_WINDOW and self.passed.count(text) < _MAX_PER_TEXT:
            self.passed.append(text)
            return True
        self.suppressed += 1
        self.latest = text
        return False
