"""Has the loaders of a pillar compile reuse file mappings and compiled code."""

from __future__ import annotations

import functools
import importlib.machinery
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks import pillar_copies
from saltext.hotpath._hooks._shape import require
from saltext.hotpath._pillar import file_mappings, module_code, scope


def wrap(lazy: ModuleType) -> None:
    stock_refresh = require(lazy.LazyLoader, "_refresh_file_mapping", "self")
    stock_loader = lazy.MODULE_KIND_MAP[lazy.MODULE_KIND_SOURCE]
    pillar_copies.wrap(lazy)

    @functools.wraps(stock_refresh)
    def _refresh_file_mapping(self: Any) -> Any:
        if not scope.is_active():
            return stock_refresh(self)
        return file_mappings.refresh(self, stock_refresh)

    def source_loader(name: str, path: str) -> Any:
        loader = stock_loader(name, path)
        if not scope.is_active() or type(loader) is not importlib.machinery.SourceFileLoader:
            return loader
        return module_code.Loader(name, path)

    lazy.LazyLoader._refresh_file_mapping = _refresh_file_mapping
    lazy.MODULE_KIND_MAP[lazy.MODULE_KIND_SOURCE] = source_loader
