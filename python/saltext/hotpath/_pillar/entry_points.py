"""Caches the entry points of the installed packages, by which Salt finds its extensions.

Salt parses every package's metadata again once its answer is half a second old. We look as often,
but only compare the files with those that were parsed.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from saltext.hotpath._pillar.cache import MIB, Cache

#: For how many seconds stock trusts its answer.
_TRUSTED_FOR = 0.5
_METADATA_FOLDERS = (".dist-info", "egg-info")


class _Entry:
    def __init__(self) -> None:
        self.checked = time.monotonic()
        self.metadata = list(_metadata())
        self.entry_points: list[Any] = []

    def is_valid(self) -> bool:
        now = time.monotonic()
        if now - self.checked >= _TRUSTED_FOR:
            if list(_metadata()) != self.metadata:
                return False
            self.checked = now
        return True


_cache: Cache[_Entry] = Cache("entry_points", 4 * MIB)


def find(search: Callable[[str, str | None], list[Any]], group: str, name: str | None) -> list[Any]:
    """Return what ``search(group, name)`` would. `search` must have no cache of its own."""
    entry = _cache.get((group, name), _Entry.is_valid)
    if entry is None:
        entry = _Entry()
        entry.entry_points = search(group, name)
        # Otherwise pip was at work during the search.
        if list(_metadata()) == entry.metadata:
            _cache.put((group, name), entry, len(repr(entry.metadata)))
    return entry.entry_points


def _metadata() -> Iterator[object]:
    """Yield what a search depends on: its finders, and the entry points of each package."""
    yield from sys.meta_path
    for folder in list(sys.path):
        try:
            names = os.listdir(folder or ".")
        except OSError:
            yield from _zip_file(folder)
            continue
        for name in names:
            if name.lower().endswith(_METADATA_FOLDERS):
                path = os.path.join(folder, name, "entry_points.txt")
                yield path, _content(path)


def _zip_file(path: str) -> Iterator[object]:
    try:
        found = os.stat(path)
    except OSError:
        return
    yield path, found.st_ino, found.st_size, found.st_ctime_ns


def _content(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return None
