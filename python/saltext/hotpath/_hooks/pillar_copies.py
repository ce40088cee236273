"""Gives a Salt module a faster ``copy.deepcopy`` within a pillar compile."""

from __future__ import annotations

import copy
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import UnknownShapeError
from saltext.hotpath._pillar import copying, merging, scope


class _CopyModule:
    """Stands in for the module `copy` among the globals of one Salt module."""

    def __init__(self, faster: Any) -> None:
        self._faster = faster

    def __getattr__(self, name: str) -> Any:
        return getattr(copy, name)

    def deepcopy(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        if scope.is_active() and not (args or kwargs):
            return self._faster(value)
        return copy.deepcopy(value, *args, **kwargs)


def wrap(module: ModuleType) -> None:
    if getattr(module, "copy", None) is not copy:
        raise UnknownShapeError("it does not import copy")
    merges = module.__name__ == "salt.utils.dictupdate"
    vars(module)["copy"] = _CopyModule(merging.deepcopy if merges else copying.deepcopy)
