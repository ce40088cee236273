"""Hands out our objects where Salt asks for a ``GitFS``, a ``GitPillar`` or a ``WinRepo``."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saltext.hotpath import _git
from saltext.hotpath._core import compat, log_once
from saltext.hotpath._git import scope
from saltext.hotpath._hooks._shape import require

_START = ("opts", "remotes", "per_remote_overrides", "per_remote_only")
_END = ("git_providers", "cache_root", "init_remotes")
_GITFS = (*_START, *_END)
_OTHERS = (*_START, "global_only", *_END)
#: From Salt 3008.7 on, the file server's backend passes only the last.
_BACKEND_KEYWORDS = {"per_remote_overrides", "per_remote_only", "init_remotes"}


def wrap(gitfs: ModuleType) -> None:
    # First, so that a master whose config names us still starts if the rest stands down.
    stock_verify = require(gitfs.GitBase, "verify_provider", "self")
    gitfs.GitBase.verify_provider = _choosing_for_itself(stock_verify)

    stock_new = require(gitfs.GitFS, "__new__", "cls", *_GITFS)
    for kind in (gitfs.GitPillar, gitfs.WinRepo):
        require(kind, "__init__", "self", *_OTHERS)
        require(kind, "checkout", "self", "fetch_on_fail")
    for name in ("file_list", "dir_list", "symlink_list"):
        require(gitfs.GitFS, name, "self", "load")
    for name in ("serve_file", "file_hash"):
        require(gitfs.GitFS, name, "self", "load", "fnd")
    require(gitfs.GitFS, "find_file", "self", "path", "tgt_env", "kwargs")
    require(gitfs.GitFS, "update", "self", "remotes")

    _divert(gitfs.GitFS, _GITFS, _gitfs, stock_new)
    _remember_last(gitfs.GitFS)
    _divert(gitfs.GitPillar, _OTHERS, functools.partial(_plain, "pillar", "GitPillar"), _blank)
    _divert(gitfs.WinRepo, _OTHERS, functools.partial(_plain, "winrepo", "WinRepo"), _blank)


def _divert(
    kind: Any, names: tuple[str, ...], ours: Callable[..., Any], stock: Callable[..., Any]
) -> None:
    """Python does not run stock's ``__init__`` on an object of another class."""

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args), **kwargs)
        if given.get("per_remote_overrides"):
            for field, fixed in compat.fixed_git_options(kind.role).items():
                given[field] = (*fixed, *(given.get(field) or ()))
        # A subclass, or a caller with providers of its own, relies on stock's insides.
        is_plain = cls is kind and "opts" in given and given.get("git_providers") is None
        if is_plain and _git.serves(kind.role, given["opts"]):
            try:
                return ours(given)
            except _git.NeedsStockError as error:
                log_once.warning(f"A {kind.role} remote is left to stock's provider: {error}")
        return stock(cls, *args, **kwargs)

    kind.__new__ = staticmethod(new if stock is _blank else functools.wraps(stock)(new))


def _remember_last(kind: Any) -> None:
    """The backend asks for a ``GitFS`` twice in each request, always with the same objects."""
    choose = kind.__new__
    last: tuple[object, object, object, object] | None = None

    @functools.wraps(choose)
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        nonlocal last
        is_usual = cls is kind and len(args) == 2 and kwargs.keys() <= _BACKEND_KEYWORDS
        is_usual = is_usual and bool(kwargs.get("init_remotes"))
        if (
            is_usual
            and (known := last)
            and known[0] is args[0]
            and known[1] is args[1]
            and known[2] == kwargs
        ):
            return known[3]
        made = choose(cls, *args, **kwargs)
        if is_usual and not isinstance(made, kind):
            last = (args[0], args[1], kwargs, made)
        return made

    kind.__new__ = staticmethod(new)


def _blank(cls: type, *_args: Any, **_kwargs: Any) -> Any:
    return object.__new__(cls)


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{_git.__name__}.{name}")


def _gitfs(given: dict[str, Any]) -> Any:
    if cachedir := scope.lasting_cachedir.get():
        given = {**given, "opts": {**given["opts"], "cachedir": cachedir}}
    if not given.get("init_remotes", True):
        # Its caller may give it remotes later, so it is not shared.
        return _plain("fileserver", "GitFS", given)
    return _module("fileserver").instances.get(*_arguments(given))


def _plain(module: str, name: str, given: dict[str, Any]) -> Any:
    return getattr(_module(module), name)(*_arguments(given))


def _arguments(given: dict[str, Any]) -> tuple[Any, Any, str | None, _git.Declared]:
    """Turn the arguments of stock's constructors into those of ours."""
    remotes = given.get("remotes") if given.get("init_remotes", True) else None
    declared = _git.Declared.of(
        **{it: given[it] for it in _git.Declared._fields if given.get(it) is not None}
    )
    cache_root = given.get("cache_root")
    return given["opts"], remotes or (), cache_root and os.fspath(cache_root), declared


def _choosing_for_itself(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(stock)
    def verify_provider(self: Any) -> None:
        opts = self.opts
        if _git.is_named(self.role, opts):
            self.opts = {**opts, f"{self.role}_provider": None}
        try:
            stock(self)
        finally:
            self.opts = opts

    return verify_provider
