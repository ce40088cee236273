"""Lets states be applied and included from a saltenv that is a commit id.

The state compiler accepts only the saltenvs that the file server lists, and no commit is listed.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath import _git
from saltext.hotpath._core import parts
from saltext.hotpath._git import selection
from saltext.hotpath._hooks._shape import require


def wrap(state: ModuleType) -> None:
    stock = require(state.LazyAvailStates, "__contains__", "self", "saltenv")
    require(state.LazyAvailStates, "__init__", "self", "hs")

    @functools.wraps(stock)
    def contains(self: Any, saltenv: object) -> bool:
        if stock(self, saltenv):
            return True
        if not _git.may_be_commit_id(str(saltenv)):
            return False
        opts = self._hs.opts
        is_on = parts.is_on(_git.PART, opts) or selection.serves("gitfs", opts)
        # `self[saltenv]` also registers the saltenv, so check first that it has any states.
        return is_on and bool(self._hs.client.list_states(saltenv)) and bool(self[saltenv])

    state.LazyAvailStates.__contains__ = contains
