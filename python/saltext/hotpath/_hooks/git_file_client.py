"""Keeps a master's own file clients from waiting for an update.

Opening a file client updates the file server. Pillar templates, reactors and orchestrations all
open one.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._git import scope
from saltext.hotpath._hooks._shape import require


def wrap(fileserver: ModuleType) -> None:
    stock = require(fileserver.FSChan, "__init__", "self", "opts", "kwargs")

    @functools.wraps(stock)
    def init(self: Any, opts: Any, **kwargs: Any) -> None:
        # A masterless minion has no other updates than these, so it must wait for them.
        is_master = opts.get("__role") != "minion"
        with scope.setting(scope.is_opening_file_client, is_master):
            stock(self, opts, **kwargs)

    fileserver.FSChan.__init__ = init
