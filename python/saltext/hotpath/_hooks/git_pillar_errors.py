"""Gives each pillar compile one commit of each remote, and lists failed remotes in ``_errors``.

An exception from the ``git`` ext_pillar would also reach ``_errors``, but would lose the data of
that ext_pillar's other remotes.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._git import scope
from saltext.hotpath._hooks._shape import require


def wrap(module: ModuleType) -> None:
    stock = require(module.Pillar, "ext_pillar", "self", "pillar", "errors")
    stock_compile = require(module.Pillar, "compile_pillar", "self", "ext")

    @functools.wraps(stock)
    def ext_pillar(self: Any, *args: Any, **kwargs: Any) -> Any:
        compile_ = scope.PillarCompile(getattr(self, "ext", None))
        with scope.setting(scope.pillar_compile, compile_):
            result = stock(self, *args, **kwargs)
        compile_.release_snapshots()
        if compile_.errors:
            _, errors = result
            errors.extend(compile_.errors)
        return result

    @functools.wraps(stock_compile)
    def compile_pillar(self: Any, *args: Any, **kwargs: Any) -> Any:
        with scope.setting(scope.is_compiling, True):
            return stock_compile(self, *args, **kwargs)

    module.Pillar.ext_pillar = ext_pillar
    module.Pillar.compile_pillar = compile_pillar
