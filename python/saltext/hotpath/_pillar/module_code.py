"""Caches the compiled code of Salt's own modules. Each loader still runs that code for itself."""

from __future__ import annotations

import importlib.machinery
from types import CodeType

from saltext.hotpath._pillar import salt_files
from saltext.hotpath._pillar.cache import MIB, Cache

#: Code takes about this many bytes of memory for each byte of its source.
_EXPANSION = 2

_cache: Cache[tuple[salt_files.Stamp, CodeType]] = Cache("module_code", 32 * MIB)


class Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType | None:
        stamp = salt_files.stamp(self.path)
        if stamp is None:
            return super().get_code(fullname)
        if entry := _cache.get(self.path, lambda entry: entry[0] == stamp):
            return entry[1]
        code = super().get_code(fullname)
        if code is not None:
            _, _, source_size, _, _ = stamp
            _cache.put(self.path, (stamp, code), source_size * _EXPANSION)
        return code
