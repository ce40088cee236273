"""``salt.loader``: serves the stock names ``inotify`` and ``service``.

The seam is the loader's class and not ``salt.loader.beacons``, because Salt may first import this
package from inside the very call of that function that must be changed.
"""

from __future__ import annotations

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import UnknownShapeError, parameters_of

_STOCK_NAMES_FOLDER = str(Path(__file__).parents[1] / "_beacons" / "stock_names")


def wrap(module: ModuleType) -> None:
    stock = module.LazyLoader.__init__
    if parameters_of(stock)[1:4] != ("module_dirs", "opts", "tag"):
        raise UnknownShapeError("LazyLoader does not take (module_dirs, opts, tag, ...)")

    @functools.wraps(stock)
    def __init__(self: Any, module_dirs: Any, opts: Any = None, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("tag") == "beacons" and opts is not None and parts.is_on("beacons", opts):
            # The first folder with a module wins. Ours goes after the operator's, before Salt's.
            stock_folder = Path(module.__path__[0]).with_name("beacons").resolve()
            folders = (Path(folder).resolve() for folder in module_dirs)
            index = next((n for n, folder in enumerate(folders) if folder == stock_folder), 0)
            module_dirs = [*module_dirs[:index], _STOCK_NAMES_FOLDER, *module_dirs[index:]]
        stock(self, module_dirs, opts, *args, **kwargs)

    module.LazyLoader.__init__ = __init__
