"""Has the loaders of a pillar compile reuse the list of Salt's extensions."""

from __future__ import annotations

import functools
import inspect
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require
from saltext.hotpath._pillar import entry_points, scope


def wrap(module: ModuleType) -> None:
    stock = require(module, "iter_entry_points", "group", "name")
    # Stock's own cache could give us an old answer, which we would then keep.
    search = inspect.unwrap(stock)

    @functools.wraps(stock)
    def iter_entry_points(group: str, name: str | None = None) -> Any:
        if not scope.is_active():
            return stock(group) if name is None else stock(group, name)
        return entry_points.find(search, group, name)

    vars(module)["iter_entry_points"] = iter_entry_points
