"""Replaces ``salt.payload.dumps`` and ``loads`` in a process whose options ask for the codec.

Those functions get no options, so the switch is the building of a loader, which does. Until then
they are Salt's own, and cost nothing extra.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import parts


def wrap(module: ModuleType) -> None:
    stock_init = module.LazyLoader.__init__

    @functools.wraps(stock_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        opts = args[1] if len(args) > 1 else kwargs.get("opts")
        if isinstance(opts, Mapping) and _is_on(opts):
            _switch_on()
        stock_init(self, *args, **kwargs)

    module.LazyLoader.__init__ = init


def _is_on(opts: config.Opts) -> bool:
    # This logs nothing: the first loader is built while logging is still being set up.
    if "codec" not in config.parse(opts.get("hotpath")).parts:
        return False
    # Importing it checks its shape, which can make the part stand down.
    importlib.import_module("salt.payload")
    return not parts.obstacle("codec", opts)


@functools.cache
def _switch_on() -> None:
    import salt.payload

    from saltext.hotpath import _codec

    salt.payload.dumps = _codec.faster_dumps(salt.payload)
    salt.payload.loads = _codec.faster_loads(salt.payload)
