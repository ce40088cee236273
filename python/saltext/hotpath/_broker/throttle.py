"""Rate limiting for what a worker logs about requests that anyone can send without signing in.

Each kind of message has its own limit, so a flood of one kind hides no other.
"""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable

from saltext.hotpath._core.log_limit import WINDOW_SECONDS, LogLimit

log = logging.getLogger(__name__)

#: The delay before the first summary. While a flood lasts, one more follows in each window.
_FIRST_SUMMARY_SECONDS = 5
#: Longer messages are truncated, because Salt logs whole payloads.
_MAX_TEXT_LENGTH = 1000


class LogThrottle(logging.Filter):
    """A filter for the root log handlers, which is active between `start` and `stop`.

    While it is active, only a few warnings and errors pass, and the rest are counted.
    """

    def __init__(self, call_later: Callable[[float, Callable[[], None]], object]) -> None:
        super().__init__()
        self._call_later = call_later
        #: The process in which the filter is active. A runner that is forked during a request
        #: inherits the filter, and must not be limited by it.
        self._pid: int | None = None
        self._kinds: dict[tuple[str, object, type], LogLimit] = {}
        #: The last record, and whether it passed.
        self._last_decision: tuple[logging.LogRecord | None, bool] = None, True
        self._is_summary_scheduled = False
        self._next_summary = 0.0

    def start(self) -> None:
        self._pid = os.getpid()
        # Filter on the handlers, because a logger's filters do not see its child loggers' records.
        for handler in logging.root.handlers:
            handler.addFilter(self)

    def stop(self) -> None:
        self._pid, self._last_decision = None, (None, True)
        if not self._is_summary_scheduled and any(kind.suppressed for kind in self._kinds.values()):
            self._is_summary_scheduled = True
            pause = max(_FIRST_SUMMARY_SECONDS, self._next_summary - time.monotonic())
            self._call_later(pause, self.log_summary)

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING or record.name == log.name or self._pid != os.getpid():
            return True
        last_record, passes = self._last_decision
        if last_record is not record:  # Each handler calls this filter with the same record.
            passes = self._admit(record)
            self._last_decision = record, passes
        return passes

    def log_summary(self) -> None:
        self._is_summary_scheduled, self._next_summary = False, time.monotonic() + WINDOW_SECONDS
        for kind in list(self._kinds.values()):
            count, kind.suppressed = kind.suppressed, 0
            if count:
                log.warning("This worker held back %d more messages like %r", count, kind.latest)

    def _admit(self, record: logging.LogRecord) -> bool:
        # The exception's type is part of the kind, because Salt logs every failure of a handler
        # with the same words.
        error = record.exc_info[1] if record.exc_info else None
        # A message without arguments may already contain a peer's text, so its line number
        # identifies it.
        name = record.name, str(record.msg) if record.args else record.lineno, type(error)
        try:
            text = record.getMessage()
        except (TypeError, ValueError):
            text = str(record.msg)
        if len(text) > _MAX_TEXT_LENGTH:
            text = f"{text[:_MAX_TEXT_LENGTH]}... ({len(text)} characters in all)"
        record.msg, record.args = text, ()
        if error is not None:
            text = f"{text} ({type(error).__name__})"
        return self._kinds.setdefault(name, LogLimit()).admits(text, time.monotonic())
