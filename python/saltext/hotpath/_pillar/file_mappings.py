"""Caches a loader's file mapping: which module each file in its folders provides.

Salt's own scan computes each mapping. It is reused for as long as the folders have the same names
in them, so a module that was just synced or removed counts in the next loader.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from saltext.hotpath._pillar import salt_files
from saltext.hotpath._pillar.cache import MIB, Cache

#: The bytes that one name in a folder costs, with its entry in the mapping.
_NAME_SIZE = 400


class _Folder(NamedTuple):
    """A folder as it was before a scan."""

    path: str
    stamp: salt_files.Stamp | None
    #: None if the folder could not be listed.
    names: list[str] | None

    @classmethod
    def read(cls, path: str) -> _Folder:
        return cls(path, salt_files.stamp(path), _names(path))

    def is_unchanged(self) -> bool:
        if salt_files.stamp(self.path) != self.stamp:
            return False
        # A listing that failed, as for lack of descriptors, may succeed with the same stamp.
        stamp_suffices = self.stamp is not None and self.names is not None
        return stamp_suffices or _names(self.path) == self.names


class _Scan(NamedTuple):
    """What a scan has read, and the attributes that it has set."""

    folders: list[_Folder]
    file_mapping: dict[str, Any]
    suffix_map: dict[str, Any]
    suffix_order: list[str]


class _Entry(NamedTuple):
    scan: _Scan
    #: Whether two scans in a row have agreed. A single one may have raced a sync, or have met a
    #: passing error, which Salt takes for an empty folder.
    is_confirmed: bool

    def is_valid(self) -> bool:
        return self.is_confirmed and all(map(_Folder.is_unchanged, self.scan.folders))


_cache: Cache[_Entry] = Cache("file_mappings", 16 * MIB)


def refresh(loader: Any, scan_folders: Callable[[Any], None]) -> None:
    """Give `loader` the attributes that ``scan_folders(loader)`` would."""
    opts = loader.opts
    # With Cython, a scan also installs an import hook.
    if opts.get("cython_enable", True) is True:
        scan_folders(loader)
        return
    inputs = (
        loader.module_dirs,
        loader.static_modules,
        loader.suffix_order,
        loader.suffix_map,
        loader.disabled,
        opts.get("optimization_order") or (),
    )
    key = (*map(tuple, inputs), opts.get("enable_zip_modules", True) is True)
    if entry := _cache.get(key, _Entry.is_valid):
        loader.file_mapping = entry.scan.file_mapping.copy()
        loader.suffix_map = entry.scan.suffix_map.copy()
        loader.suffix_order = entry.scan.suffix_order.copy()
        return
    folders = [folder for path in loader.module_dirs for folder in _folders_of(os.fspath(path))]
    scan_folders(loader)
    results = loader.file_mapping.copy(), loader.suffix_map.copy(), loader.suffix_order.copy()
    scan, previous = _Scan(folders, *results), _cache.peek(key)
    size = sum(1 + len(folder.names or ()) for folder in folders) * _NAME_SIZE
    _cache.put(key, _Entry(scan, previous is not None and previous.scan == scan), size)


def _folders_of(path: str) -> Iterator[_Folder]:
    """Yield the folder `path`, its bytecode folder, and whatever in them may be a package."""
    folder = _Folder.read(path)
    yield folder
    for name in folder.names or ():
        if name == "__pycache__":
            yield from _folders_of(os.path.join(path, name))
        elif not name.startswith("_") and not os.path.splitext(name)[1]:
            yield _Folder.read(os.path.join(path, name))


def _names(path: str) -> list[str] | None:
    try:
        return os.listdir(path)
    except OSError:
        return None
