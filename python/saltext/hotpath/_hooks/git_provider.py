"""Returns our objects where Salt constructs a ``GitFS``, a ``GitPillar`` or a ``WinRepo``."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from saltext.hotpath import _git
from saltext.hotpath._core import compat, log_once
from saltext.hotpath._git import scope, selection
from saltext.hotpath._hooks._shape import require

_LEADING_PARAMETERS = ("opts", "remotes", "per_remote_overrides", "per_remote_only")
_TRAILING_PARAMETERS = ("git_providers", "cache_root", "init_remotes")
_GITFS_PARAMETERS = (*_LEADING_PARAMETERS, *_TRAILING_PARAMETERS)
_OTHER_PARAMETERS = (*_LEADING_PARAMETERS, "global_only", *_TRAILING_PARAMETERS)
#: The keywords that the file server's backend passes. From Salt 3008.7 on it passes only the last.
_BACKEND_KEYWORDS = {"per_remote_overrides", "per_remote_only", "init_remotes"}


def wrap(gitfs: ModuleType) -> None:
    # This must hold whatever else is wrong with Salt's code, so its shape is not checked.
    gitfs.GitBase.init_remotes = _without_signed_remotes(gitfs.GitBase.init_remotes)

    # This is wrapped next, so that a master with ``*_provider: hotpath`` still starts, on a stock
    # provider, if a check below fails and the part stands down.
    stock_verify = require(gitfs.GitBase, "verify_provider", "self")
    gitfs.GitBase.verify_provider = _ignoring_our_name(stock_verify)

    stock_new = require(gitfs.GitFS, "__new__", "cls", *_GITFS_PARAMETERS)
    for stock_class in (gitfs.GitPillar, gitfs.WinRepo):
        require(stock_class, "__init__", "self", *_OTHER_PARAMETERS)
        require(stock_class, "checkout", "self", "fetch_on_fail")
    for name in ("file_list", "dir_list", "symlink_list"):
        require(gitfs.GitFS, name, "self", "load")
    for name in ("serve_file", "file_hash"):
        require(gitfs.GitFS, name, "self", "load", "fnd")
    require(gitfs.GitFS, "find_file", "self", "path", "tgt_env", "kwargs")
    require(gitfs.GitFS, "update", "self", "remotes")

    _replace_constructor(gitfs.GitFS, _GITFS_PARAMETERS, _construct_gitfs, stock_new)
    _memoize_last(gitfs.GitFS)
    _replace_constructor(
        gitfs.GitPillar,
        _OTHER_PARAMETERS,
        functools.partial(_construct, "pillar", "GitPillar"),
        _object_new,
    )
    _replace_constructor(
        gitfs.WinRepo,
        _OTHER_PARAMETERS,
        functools.partial(_construct, "winrepo", "WinRepo"),
        _object_new,
    )


def _replace_constructor(
    stock_class: Any, names: tuple[str, ...], ours: Callable[..., Any], stock: Callable[..., Any]
) -> None:
    """Replace ``stock_class.__new__``, so that it calls `ours` for a role that we serve.

    Python does not call stock's ``__init__`` on an object of another class. `names` are the
    constructor's positional parameters.
    """

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args), **kwargs)
        if given.get("per_remote_overrides"):
            for field, fixed in compat.fixed_git_options(stock_class.role).items():
                given[field] = (*fixed, *(given.get(field) or ()))
        # A subclass, or a caller with providers of its own, relies on stock's internals.
        is_plain = cls is stock_class and "opts" in given and given.get("git_providers") is None
        if is_plain and selection.serves(stock_class.role, given["opts"]):
            try:
                return ours(given)
            except _git.NeedsStockError as error:
                log_once.warning(
                    f"A {stock_class.role} remote is left to stock's provider: {error}"
                )
        return stock(cls, *args, **kwargs)

    stock_class.__new__ = staticmethod(new if stock is _object_new else functools.wraps(stock)(new))


def _memoize_last(stock_class: Any) -> None:
    """Memoise the last ``GitFS``: the backend asks for the same one twice in each request."""
    choose = stock_class.__new__
    last: tuple[object, object, object, object] | None = None

    @functools.wraps(choose)
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        nonlocal last
        is_backend_call = (
            cls is stock_class and len(args) == 2 and kwargs.keys() <= _BACKEND_KEYWORDS
        )
        is_backend_call = is_backend_call and bool(kwargs.get("init_remotes"))
        if (
            is_backend_call
            and (known := last)
            and known[0] is args[0]
            and known[1] is args[1]
            and known[2] == kwargs
        ):
            return known[3]
        made = choose(cls, *args, **kwargs)
        if is_backend_call and not isinstance(made, stock_class):
            last = (args[0], args[1], kwargs, made)
        return made

    stock_class.__new__ = staticmethod(new)


def _object_new(cls: type, *_args: Any, **_kwargs: Any) -> Any:
    return object.__new__(cls)


@functools.cache
def _module(name: str) -> ModuleType:
    return importlib.import_module(f"{_git.__name__}.{name}")


def _construct_gitfs(given: dict[str, Any]) -> Any:
    if cachedir := scope.real_cachedir.get():
        given = {**given, "opts": {**given["opts"], "cachedir": cachedir}}
    if not given.get("init_remotes", True):
        # The caller may add remotes later, so this object must not be shared.
        return _construct("fileserver", "GitFS", given)
    return _module("fileserver").instances.get(*_arguments(given))


def _construct(module: str, name: str, given: dict[str, Any]) -> Any:
    return getattr(_module(module), name)(*_arguments(given))


def _arguments(given: dict[str, Any]) -> tuple[Any, Any, str | None, _git.Declared]:
    """Turn the arguments of stock's constructors into those of ours."""
    remotes = given.get("remotes") if given.get("init_remotes", True) else None
    declared = _git.Declared.of(
        **{field: given[field] for field in _git.Declared._fields if given.get(field) is not None}
    )
    cache_root = given.get("cache_root")
    return given["opts"], remotes or (), cache_root and os.fspath(cache_root), declared


def _without_signed_remotes(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Keep the remotes that have signers from stock's providers, which verify nothing."""

    @functools.wraps(stock)
    def init_remotes(self: Any, remotes: Any, *args: Any, **kwargs: Any) -> Any:
        if _git.may_have_signers(self.opts):
            remotes = _module("withheld").left_for_stock(self, remotes)
        return stock(self, remotes, *args, **kwargs)

    return init_remotes


def _ignoring_our_name(stock: Callable[[Any], None]) -> Callable[[Any], None]:
    """Make stock choose a provider itself where the config names ours, which it would reject."""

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
