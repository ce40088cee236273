"""Makes a truth test of Salt 3008's options cheap within a pillar compile.

``OptsDict`` has no ``__bool__``, so Python calls its ``__len__``, which looks up every key. Salt
makes such a test for each loader and for each module that it loads.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from saltext.hotpath._pillar import scope


def wrap(module: ModuleType) -> None:
    def has_keys(self: Any) -> bool:
        return (scope.is_active() and "pillar_roots" in self) or len(self) > 0

    if not hasattr(module.OptsDict, "__bool__"):
        module.OptsDict.__bool__ = has_keys
