"""The caches of one process. Each has a bound, and drops its least recently used entries."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

MIB = 1 << 20
#: The bytes that an entry costs beyond its content, so that small entries are bounded too.
_OVERHEAD = 1024

_all: dict[str, Cache[Any]] = {}


class Cache(Generic[T]):
    """Holds values of at most `limit` bytes in all, by the sizes that `put` is given."""

    def __init__(self, name: str, limit: int) -> None:
        self._limit = limit
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._size = 0
        self._start_in_this_process()
        os.register_at_fork(after_in_child=self._start_in_this_process)
        _all[name] = self

    def _start_in_this_process(self) -> None:
        # One of the parent's threads may hold the old lock.
        self._lock = threading.RLock()
        self._hits = self._misses = self._evictions = 0

    def get(self, key: Hashable, is_valid: Callable[[T], bool]) -> T | None:
        """Return the value for `key` if it is still valid, and count a hit or a miss."""
        value = self.peek(key)
        is_hit = value is not None and is_valid(value)
        with self._lock:
            self._hits += is_hit
            self._misses += not is_hit
        return value if is_hit else None

    def peek(self, key: Hashable) -> T | None:
        """Return the value for `key`, valid or not."""
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: T, size: int) -> None:
        size += _OVERHEAD
        if size > self._limit:
            return
        with self._lock:
            if replaced := self._entries.pop(key, None):
                self._size -= replaced[1]
            self._entries[key] = value, size
            self._size += size
            while self._size > self._limit and self._entries:
                _, (_, freed) = self._entries.popitem(last=False)
                self._size -= freed
                self._evictions += 1

    def statistics(self) -> dict[str, int]:
        return {
            "hits": self._hits,
            "misses": self._misses,
            "evictions": self._evictions,
            "entries": len(self._entries),
            "bytes": self._size,
        }


def statistics() -> dict[str, dict[str, int]]:
    """Return the counters of each cache that this process has used."""
    return {name: cache.statistics() for name, cache in list(_all.items())}
