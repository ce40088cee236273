"""A faster ``copy.deepcopy`` for options and pillar data, which are mostly dicts and lists."""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any

_IMMUTABLE = frozenset({str, int, bool, float, bytes, type(None)})
_are_immutable = _IMMUTABLE.issuperset


def deepcopy(value: Any) -> Any:
    """Return what ``copy.deepcopy(value)`` would, with the same objects shared within it."""
    return _copy(value, {})


def _copy(value: Any, memo: dict[int, Any]) -> Any:
    """`memo` has the copy of each object so far, by id. ``copy.deepcopy`` uses it too."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if kind is list:
        copied = memo[id(value)] = value.copy()
        if not _are_immutable(map(type, value)):
            copied[:] = [_copy(item, memo) for item in value]
        return copied
    is_plain = kind is dict or (kind is OrderedDict and not vars(value))
    if is_plain and _are_immutable(map(type, value)):
        copied = memo[id(value)] = value.copy()
        for key, item in value.items():
            if type(item) not in _IMMUTABLE:
                copied[key] = _copy(item, memo)
        return copied
    return copy.deepcopy(value, memo)
