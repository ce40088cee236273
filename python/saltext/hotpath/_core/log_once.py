"""Messages that a daemon logs once, however often it or its forked children meet the cause."""

from __future__ import annotations

import logging

_log = logging.getLogger("saltext.hotpath")
_said: set[str] = set()


def error(message: str) -> None:
    _once(logging.ERROR, message)


def warning(message: str) -> None:
    _once(logging.WARNING, message)


def _once(level: int, message: str) -> None:
    if message not in _said:
        _said.add(message)
        _log.log(level, "%s", message)
