"""``salt.loader.lazy``: lets Salt's loader find our modules, and read them, in `_files`' memory.

Without this, ``salt-run`` has no doctor once it has become a user who cannot read the package, and
one of our files that cannot be read stops any program that loads all the modules of its kind.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath import _files

_KINDS = ("beacons", "log_handlers", "modules", "output", "runners")
_STOCK_NAMES = f"{_files.FOLDER}/_beacons/stock_names"


def wrap(lazy: ModuleType) -> None:
    salts_folder = lazy.SALT_BASE_PATH
    stock_refresh = lazy.LazyLoader._refresh_file_mapping
    stock_loader = lazy.MODULE_KIND_MAP[lazy.MODULE_KIND_SOURCE]
    # Salt drops our folders from a loader if it cannot read the entry point, so go by its own.
    ours = {f"{salts_folder}/{kind}": _modules_in(f"{_files.FOLDER}/{kind}") for kind in _KINDS}
    ours[_STOCK_NAMES] = _modules_in(_STOCK_NAMES)

    @functools.wraps(stock_refresh)
    def _refresh_file_mapping(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_refresh(self, *args, **kwargs)
        for folder in self.module_dirs:
            for name, path in ours.get(folder, ()):
                found = self.file_mapping.get(name)
                is_served = found and not found[0].startswith(f"{salts_folder}/")
                if not is_served and name not in self.disabled:
                    self.file_mapping[name] = (path, ".py", 0)
        return result

    def source_loader(name: str, path: str) -> Any:
        return (_files.Loader if _files.is_ours(path) else stock_loader)(name, path)

    lazy.LazyLoader._refresh_file_mapping = _refresh_file_mapping
    lazy.MODULE_KIND_MAP[lazy.MODULE_KIND_SOURCE] = source_loader


def _modules_in(folder: str) -> list[tuple[str, str]]:
    """Return the name and the path of each module."""
    start = len(folder) + 1
    paths = (it for it in _files.AT_START.texts if it.startswith(f"{folder}/"))
    return [(it[start:-3], it) for it in paths if it.endswith(".py") and it[start] != "_"]
