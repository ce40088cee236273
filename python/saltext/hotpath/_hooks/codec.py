"""``salt.loader.lazy``: installs the codec once a loader is built with options that ask for it.

``salt.payload.dumps`` and ``loads`` receive no options, so they cannot decide for each call. A
loader does receive them. Until then the two functions stay Salt's own, at no extra cost.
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
        # The signature is not checked: the arguments are passed on untouched, and if `opts` has
        # moved, the codec only stays off.
        opts = args[1] if len(args) > 1 else kwargs.get("opts")
        if isinstance(opts, Mapping) and _is_on(opts):
            _switch_on()
        stock_init(self, *args, **kwargs)

    module.LazyLoader.__init__ = init


def _is_on(opts: config.Opts) -> bool:
    # This must not log: the first loader is built while Salt is still setting up logging.
    if "codec" not in config.parse(opts.get("hotpath")).parts:
        return False
    # The import runs the `codec_payload` hook, whose checks can make the part stand down.
    importlib.import_module("salt.payload")
    return not parts.obstacle("codec", opts)


@functools.cache
def _switch_on() -> None:
    import salt.payload

    from saltext.hotpath import _codec

    salt.payload.dumps = _codec.faster_dumps(salt.payload)
    salt.payload.loads = _codec.faster_loads(salt.payload)
