"""Spares Salt a copy of the whole pillar for each SLS that it merges into it.

``Pillar.render_pillar`` does ``pillar = update(deepcopy(pillar), data)`` for each SLS, which takes
time in the square of their number. But nothing else refers to any of that pillar, except to the
values that the last ``update`` has assigned. So copying only those has the same effect.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from saltext.hotpath._pillar import copying

#: The merging strategies that change nothing before they copy.
STRATEGIES = ("smart", "recurse", "none")

#: A dict within the pillar, and one of its keys.
_Slot = tuple[dict[Any, Any], Any]


class Merges:
    """The merges of one call of ``render_pillar``."""

    def __init__(self) -> None:
        #: How many calls of ``render_pstate`` are running. An ``include`` makes a nested one.
        self.depth = 0
        #: The data that ``render_pillar`` is about to merge, if it is.
        self.next_data: object = None
        #: The last copy, and the slots that ``update`` then assigned, if those are known.
        self._pillar: object = None
        self._assigned: list[_Slot] | None = None

    def copy(self, pillar: Any) -> Any:
        data, self.next_data = self.next_data, None
        if not isinstance(data, dict):
            return copying.deepcopy(pillar)
        if pillar is self._pillar and self._assigned is not None:
            values = copying.deepcopy([owner[key] for owner, key in self._assigned])
            for (owner, key), value in zip(self._assigned, values):
                owner[key] = value
        else:
            pillar = copying.deepcopy(pillar)
        self._pillar, self._assigned = pillar, _slots_to_assign(pillar, data)
        return pillar


current: ContextVar[Merges | None] = ContextVar("pillar_merges", default=None)


def deepcopy(value: Any) -> Any:
    """Stand in for ``copy.deepcopy`` in Salt's merges."""
    merges = current.get()
    return merges.copy(value) if merges else copying.deepcopy(value)


def _slots_to_assign(pillar: Any, data: Any) -> list[_Slot] | None:
    """Return where ``update(pillar, data)`` will put values, or None if that is hard to foresee.

    It is for a mapping of an unknown class, and for a dict that a YAML anchor leads to twice.
    """
    slots, visited, pending = [], set(), [(pillar, data)]
    while pending:
        target, source = pending.pop()
        if id(target) in visited or not {type(target), type(source)} <= {dict, OrderedDict}:
            return None
        visited.add(id(target))
        for key, value in source.items():
            if isinstance(target.get(key), Mapping) and isinstance(value, Mapping):
                pending.append((target[key], value))
            else:
                slots.append((target, key))
    return slots
