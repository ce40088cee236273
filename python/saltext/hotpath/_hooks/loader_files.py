"""Makes Salt's loader find and read our modules in the copy that `_files` keeps in memory.

Without this hook, ``salt-run`` would lose the doctor after switching to a user who cannot read the
package. And one unreadable file of ours would stop any program that loads all modules of that kind.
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
    # Salt leaves our folders out of a loader if it cannot read our entry point. So our modules are
    # keyed by Salt's own folder of their kind, which is always there.
    ours = {f"{salts_folder}/{kind}": _modules_in(f"{_files.FOLDER}/{kind}") for kind in _KINDS}
    ours[_STOCK_NAMES] = _modules_in(_STOCK_NAMES)

    @functools.wraps(stock_refresh)
    def _refresh_file_mapping(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock_refresh(self, *args, **kwargs)
        for folder in self.module_dirs:
            for name, path in ours.get(folder, ()):
                mapped = self.file_mapping.get(name)
                is_overridden = mapped and not mapped[0].startswith(f"{salts_folder}/")
                if not is_overridden and name not in self.disabled:
                    self.file_mapping[name] = (path, ".py", 0)
        return result

    def source_loader(name: str, path: str) -> Any:
        return (_files.Loader if _files.is_ours(path) else stock_loader)(name, path)

    lazy.LazyLoader._refresh_file_mapping = _refresh_file_mapping
    lazy.MODULE_KIND_MAP[lazy.MODULE_KIND_SOURCE] = source_loader


def _modules_in(folder: str) -> list[tuple[str, str]]:
    """Return the name and the path of each public module in one of our folders."""
    start = len(folder) + 1
    paths = (path for path in _files.AT_START.contents if path.startswith(f"{folder}/"))
    return [(path[start:-3], path) for path in paths if path.endswith(".py") and path[start] != "_"]
