"""Opens a pillar compile's file server only once a template uses it, which few do."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._hooks._shape import require
from saltext.hotpath._pillar import scope

#: The attribute that holds a channel's arguments until it is opened.
_UNOPENED = "_hotpath_arguments"


def wrap(fileserver: ModuleType) -> None:
    cls = fileserver.FSChan
    stock_init = require(cls, "__init__", "self", "opts", "kwargs")
    stock_close = require(cls, "close", "self")

    @functools.wraps(stock_init)
    def init(self: Any, opts: Any, **kwargs: Any) -> None:
        # With other options, opening also updates the file server, which must not be put off.
        if scope.is_active() and opts.get("file_client") == "local" and "__fs_update" in opts:
            setattr(self, _UNOPENED, (opts, kwargs))
        else:
            stock_init(self, opts, **kwargs)

    def open_on_first_use(self: Any, name: str) -> Any:
        if arguments := vars(self).get(_UNOPENED):
            opts, kwargs = arguments
            stock_init(self, opts, **kwargs)
            # After an error the arguments stay, so that the next use reports the cause too.
            vars(self).pop(_UNOPENED, None)
        return object.__getattribute__(self, name)

    @functools.wraps(stock_close)
    def close(self: Any) -> None:
        # Salt's `close` would open it, by asking whether it is open.
        if _UNOPENED not in vars(self):
            stock_close(self)

    cls.__init__, cls.__getattr__, cls.close = init, open_on_first_use, close
