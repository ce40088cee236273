"""Puts our locks under every git provider.

Stock's ``gen_lock`` and ``lock`` stay, with their waits and their output. They rest on ``_lock``
and ``clear_lock``, the only users of the semaphore that a dead process can take with it.
"""

from __future__ import annotations

import contextlib
import contextvars
import errno
import functools
import importlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require

if TYPE_CHECKING:
    from saltext.hotpath._git_locks import RemoteLock

PART = "git_locks"

Function = Callable[..., Any]

#: Whether the call comes from a command whose very purpose is to clear locks.
_clearing_on_request = contextvars.ContextVar("clearing_on_request", default=False)
_used_in_this_process = False


def wrap(gitfs: ModuleType) -> None:
    try:
        changes = _plan(gitfs)
    except Exception:
        _warn_on_first_use(gitfs.GitProvider)
        raise
    for change in changes:
        setattr(*change)


def _plan(gitfs: ModuleType) -> list[tuple[object, str, Function]]:
    """Check every seam, and return what to put in its place."""
    provider = gitfs.GitProvider
    require(provider, "_get_lock_file", "self", "lock_type")
    require(provider, "_clear_lock", "self", "lock_type")
    methods: list[tuple[type, str, tuple[str, ...], Function]] = [
        (provider, "_lock", ("lock_type", "failhard"), _take),
        (provider, "clear_lock", ("lock_type",), _clear),
        (provider, "gen_lock", ("lock_type", "timeout", "poll_interval"), _hold),
        (provider, "lock", (), _set_manually),
        (gitfs.GitBase, "clear_lock", ("remote", "lock_type"), _clear_on_request),
        (gitfs.GitPython, "checkout", ("fetch_on_fail",), _checkout),
        (gitfs.Pygit2, "checkout", ("fetch_on_fail",), _checkout),
    ]
    # Before gitcli had a working tree, its checkout wrote nothing.
    if getattr(getattr(gitfs, "GitCLI", None), "checks_out_to_working_dir", False):
        methods.append((gitfs.GitCLI, "_run_git", ("git_args", "kwargs"), _run_git))
        methods.append((gitfs.GitCLI, "checkout", ("fetch_on_fail",), _checkout))
    changes: list[tuple[object, str, Function]] = [
        (owner, name, _when_on(ours, require(owner, name, "self", *parameters)))
        for owner, name, parameters, ours in methods
    ]
    if hasattr(gitfs, cleanup := "gitfs_finalize_cleanup"):
        changes.append((gitfs, cleanup, _unless_used(require(gitfs, cleanup, "cache_dir"))))
    return changes


def _warn_on_first_use(provider: Any) -> None:
    """A program that uses Salt's Python API shows us its options nowhere else."""
    stock = provider.__init__

    @functools.wraps(stock)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        parts.is_on(PART, getattr(self, "opts", {}))

    provider.__init__ = init


def _when_on(ours: Function, stock: Function) -> Function:
    @functools.wraps(stock)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if parts.is_on(PART, getattr(self, "opts", {})):
            return ours(stock, self, *args, **kwargs)
        return stock(self, *args, **kwargs)

    return method


def _unless_used(stock_cleanup: Function) -> Function:
    """On SIGTERM stock removes lock files while git still runs, and so all sign of a death."""

    @functools.wraps(stock_cleanup)
    def cleanup(*args: Any, **kwargs: Any) -> None:
        if not (_used_in_this_process and parts.can_run(PART)):
            stock_cleanup(*args, **kwargs)

    return cleanup


def _lock_of(provider: Any, lock_type: str) -> RemoteLock:
    global _used_in_this_process
    _used_in_this_process = True
    module = importlib.import_module("saltext.hotpath._git_locks")
    lock: RemoteLock = module.RemoteLock(provider, lock_type)
    return lock


def _take(stock: Function, provider: Any, lock_type: str = "update", failhard: bool = False) -> Any:
    lock = _lock_of(provider, lock_type)
    try:
        return lock.take()
    except FileExistsError:
        if failhard:
            raise
        return None
    except OSError as error:
        if error.errno != errno.ENOLCK:
            raise lock.failure(error) from error
    reason = f"the filesystem of {lock.shown_path} has no kernel locks"
    parts.stand_down(PART, reason, kind=parts.NO_KERNEL_LOCKS)
    parts.can_run(PART)
    return stock(provider, lock_type, failhard)


def _clear(_: Function, provider: Any, lock_type: str = "update") -> Any:
    return _lock_of(provider, lock_type).clear(force=_clearing_on_request.get())


@contextlib.contextmanager
def _hold(
    stock: Function, provider: Any, lock_type: str = "update", *args: Any, **kwargs: Any
) -> Iterator[Any]:
    lock = _lock_of(provider, lock_type)
    with stock(provider, lock_type, *args, **kwargs) as value, lock.noticing_interruption():
        yield value


def _set_manually(stock: Function, provider: Any) -> Any:
    locked, errors = stock(provider)
    if locked:
        _lock_of(provider, "update").make_manual()
    return locked, errors


def _clear_on_request(stock: Function, *args: Any, **kwargs: Any) -> Any:
    token = _clearing_on_request.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _clearing_on_request.reset(token)


def _checkout(stock: Function, provider: Any, *args: Any, **kwargs: Any) -> Any:
    # Stock takes no lock if HEAD is right, though a dead holder may have left half of the files.
    _lock_of(provider, "checkout").see_finished()
    return stock(provider, *args, **kwargs)


def _run_git(stock: Function, provider: Any, git_args: list[str], **kwargs: Any) -> Any:
    done = stock(provider, git_args, **kwargs)
    # Gitcli forces its checkouts, so one that fails has stopped halfway. It raises nothing.
    if done.returncode != 0 and git_args[:1] == ["--work-tree"] and git_args[2:3] == ["checkout"]:
        _lock_of(provider, "checkout").interrupt()
    return done
