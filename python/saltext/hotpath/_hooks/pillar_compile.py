"""Marks the calls in which the part is active: building a ``Pillar``, and compiling it.

The part's other hooks are applied at the first such call, so no other program has to load them.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require
from saltext.hotpath._pillar import scope

#: Each of the other hooks, the module that it patches if this Salt has that, and any other Salt
#: modules whose inner workings it depends on.
_LATE_HOOKS = (
    ("pillar_templates", "salt.utils.jinja"),
    ("pillar_loaders", "salt.loader.lazy"),
    ("pillar_entry_points", "salt.utils.entrypoints"),
    ("pillar_options", "salt.utils.optsdict"),
    ("pillar_merges", "salt.pillar", "salt.utils.dictupdate"),
    ("pillar_matchers", "salt.pillar", "salt.matchers"),
    ("pillar_file_server", "salt.fileserver"),
    ("pillar_copies", "salt.utils.dictupdate"),
)
_first_call = threading.Lock()


def wrap(module: ModuleType) -> None:
    stock_init = require(
        module.Pillar,
        "__init__",
        *("self", "opts", "grains", "minion_id", "saltenv", "ext", "functions"),
        *("pillar_override", "pillarenv", "extra_minion_data"),
    )
    stock_compile = require(module.Pillar, "compile_pillar", "self", "ext")

    @functools.wraps(stock_init)
    def init(self: Any, opts: Any, *args: Any, **kwargs: Any) -> None:
        _run(opts, functools.partial(stock_init, self, opts, *args, **kwargs))

    @functools.wraps(stock_compile)
    def compile_pillar(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return _run(self.opts, functools.partial(stock_compile, self, *args, **kwargs))
        finally:
            # Each git remote is a compile within the minion's.
            if not scope.is_active() and scope.serves(self.opts):
                from saltext.hotpath._pillar import report

                report.publish()

    module.Pillar.__init__ = init
    module.Pillar.compile_pillar = compile_pillar


def _run(opts: Any, stock: Callable[[], Any]) -> Any:
    # The lock is never released, so only one call applies the hooks. Each works without the rest.
    if scope.serves(opts) and _first_call.acquire(blocking=False):
        _apply_late_hooks()
    token = scope.active.set(scope.serves(opts))
    try:
        return stock()
    finally:
        scope.active.reset(token)


def _apply_late_hooks() -> None:
    for hook, salt_module, *others in _LATE_HOOKS:
        try:
            if not importlib.util.find_spec(salt_module):
                continue
            module = importlib.import_module(salt_module)
            # Unreviewed code may depend on something that a cache's key lacks, so it stays stock's.
            unreviewed = parts.unreviewed(scope.PART)
            if not any(name.startswith((salt_module, *others)) for name in unreviewed):
                importlib.import_module(f"{__package__}.{hook}").wrap(module)
        except Exception as error:
            parts.stand_down(scope.PART, f"{salt_module} is not as expected ({error})")
            return
