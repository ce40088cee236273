"""Patches two runners. The hook is on Salt's loader, which runs its own copy of each module.

``winrepo.update_git_repos`` uses no provider at all if pygit2 and GitPython are missing, and
``git_pillar.update`` fetches one remote after the other.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._git import scope, selection
from saltext.hotpath._hooks._shape import UnknownShapeError, require


def wrap(lazy: ModuleType) -> None:
    parameters = ("self", "mod", "module_name", "virtual_func")
    stock = require(lazy.LazyLoader, "_process_virtual", *parameters)

    @functools.wraps(stock)
    def process_virtual(self: Any, mod: Any, module_name: str, *args: Any, **kwargs: Any) -> Any:
        is_ours = module_name in ("winrepo", "git_pillar") and self.tag == "runners"
        if is_ours and selection.serves(module_name, self.opts):
            _patch(mod, module_name)
        elif is_ours and module_name == "winrepo" and _git.may_have_signers(self.opts):
            # Without a provider, the runner would clone a remote whether or not it has signers.
            signers = importlib.import_module(f"{_git.__name__}.signers")
            if signers.requiring(module_name, self.opts):
                _patch(mod, module_name)
        return stock(self, mod, module_name, *args, **kwargs)

    lazy.LazyLoader._process_virtual = process_virtual


def _patch(runner: Any, name: str) -> None:
    if name == "winrepo":
        runner._legacy_git = lambda: False
        return
    try:
        stock = require(runner, "update", "branch", "repo")
    except UnknownShapeError:
        return  # The runner still works, only more slowly.
    if not hasattr(stock, "__wrapped__"):
        runner.update = _with_prefetch(stock, lambda: runner.__opts__)


def _with_prefetch(stock: Callable[..., Any], opts: Callable[[], config.Opts]) -> Any:
    @functools.wraps(stock)
    def update(branch: object = None, repo: object = None) -> Any:
        pillar = importlib.import_module("saltext.hotpath._git.pillar")
        with scope.setting(scope.prefetched, pillar.update_on_request(opts(), branch, repo)):
            return stock(branch, repo)

    return update
