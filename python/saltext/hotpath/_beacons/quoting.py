"""The settings that Salt reads for every beacon, when they are in quotes or share a list item.

Salt takes ``"false"`` for true, and ``interval: "5"`` stops all of its beacons with a TypeError.
Once it has read such a setting it deletes the whole item, for ``enabled`` from the live config.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from saltext.hotpath.config import as_bool

_SWITCHES = ("enabled", "run_once", "disable_during_state_run")


def as_meant(config: Any, names: Iterable[str]) -> Any:
    """Return `config` as its author meant it for the beacons `names`: itself, if that is so."""
    meant = {name: _one_key_each(config[name]) for name in names}
    changed = {name: items for name, items in meant.items() if items != config[name]}
    return {**config, **changed} if changed else config


def fault(settings: Mapping[str, Any]) -> str | None:
    """Return what is wrong with a value that has no meaning, in quotes or out of them."""
    interval = _value("interval", settings.get("interval"))
    if interval and not isinstance(interval, (int, float)):
        return f"has the interval {interval!r}, which is not a number of seconds."
    for key in _SWITCHES:
        if isinstance(value := _value(key, settings.get(key)), str):
            return f"has {key} set to {value!r}, which is neither true nor false."
    return None


def _one_key_each(items: list[Any]) -> list[Any]:
    split = []
    for item in items:
        if isinstance(item, Mapping):
            split += [{key: _value(key, value)} for key, value in item.items()]
        else:
            split.append(item)
    return split


def _value(key: object, value: object) -> object:
    if not isinstance(value, str):
        return value
    if key == "interval" and re.fullmatch(r"\s*[0-9]+(\.[0-9]+)?\s*", value):
        return float(value)
    truth = as_bool(value) if key in _SWITCHES else None
    return value if truth is None else truth
