"""``salt.loader``: serves the stock names ``inotify`` and ``service``.

The seam is the loader's class. By the time that Salt imports this package, it may be inside the
very call of ``salt.loader.beacons`` that matters.
"""

from __future__ import annotations

import functools
from pathlib import Path
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import UnknownShapeError, parameters_of

_OURS = str(Path(__file__).parents[1] / "_beacons" / "stock_names")


def wrap(module: ModuleType) -> None:
    stock = module.LazyLoader.__init__
    if parameters_of(stock)[1:4] != ("module_dirs", "opts", "tag"):
        raise UnknownShapeError("LazyLoader does not take (module_dirs, opts, tag, ...)")

    @functools.wraps(stock)
    def __init__(self: Any, module_dirs: Any, opts: Any = None, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("tag") == "beacons" and parts.is_on("beacons", opts or {}):
            # The first folder wins, and the operator's own beacons come before Salt's.
            salts = Path(module.__path__[0]).with_name("beacons").resolve()
            place = next((n for n, it in enumerate(module_dirs) if Path(it).resolve() == salts), 0)
            module_dirs = [*module_dirs[:place], _OURS, *module_dirs[place:]]
        stock(self, module_dirs, opts, *args, **kwargs)

    module.LazyLoader.__init__ = __init__
