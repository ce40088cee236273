"""Logs each distinct message once. A forked child inherits the set of logged messages.

This is outside `_core` because `config`, which `_core` imports, logs through it too.
"""

from __future__ import annotations

import logging

_log = logging.getLogger("saltext.hotpath")
_logged: set[str] = set()


def error(message: str) -> None:
    _once(logging.ERROR, message)


def warning(message: str) -> None:
    _once(logging.WARNING, message)


def _once(level: int, message: str) -> None:
    if message not in _logged:
        _logged.add(message)
        _log.log(level, "%s", message)
