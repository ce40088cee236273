"""Normalizes the settings that Salt itself reads from every beacon, such as ``interval``.

Salt mishandles them in two ways. It does not parse quoted values: ``"false"`` counts as true, and
``interval: "5"`` stops all beacons with a TypeError. And after reading such a setting it deletes
the whole list item, with any other keys in that item; for ``enabled``, from the live config.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from saltext.hotpath.config import as_bool

_BOOLEANS = ("enabled", "run_once", "disable_during_state_run")
_KEYS = ("interval", *_BOOLEANS)


def normalized(items: list[Any]) -> list[Any]:
    """Return a beacon's `items`, with each of those settings unquoted and in an item of its own."""
    result = []
    for item in items:
        if not isinstance(item, Mapping):
            result.append(item)
            continue
        own = {key: value for key, value in item.items() if key not in _KEYS}
        result += [own] if own or not item else []
        result += [{key: _unquoted(key, value)} for key, value in item.items() if key in _KEYS]
    return result


def find_problem(settings: Mapping[str, Any]) -> str | None:
    """Describe a common setting that is invalid even when unquoted, or return None."""
    interval = _unquoted("interval", settings.get("interval"))
    if interval and not isinstance(interval, (int, float)):
        return f"has the interval {interval!r}, which is not a number of seconds."
    for key in _BOOLEANS:
        if isinstance(value := _unquoted(key, settings.get(key)), str):
            return f"has {key} set to {value!r}, which is neither true nor false."
    return None


def _unquoted(key: object, value: object) -> object:
    if not isinstance(value, str):
        return value
    if key == "interval" and re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", value):
        return float(value)
    boolean = as_bool(value) if key in _BOOLEANS else None
    return value if boolean is None else boolean
