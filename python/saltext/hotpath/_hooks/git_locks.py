"""``salt.utils.gitfs``: makes every stock git provider use our locks.

Stock's ``gen_lock`` and ``lock`` still run, with their waits and their output. They call ``_lock``
and ``clear_lock``, which we replace. Those two are also the only users of stock's shared semaphore,
which stays taken forever if a process dies while holding it.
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

#: True during a command whose purpose is to clear locks, such as ``cache.clear_git_lock``.
_clearing_on_request = contextvars.ContextVar("clearing_on_request", default=False)
_used_in_this_process = False


def wrap(gitfs: ModuleType) -> None:
    try:
        changes = _plan_changes(gitfs)
    except Exception:
        _warn_on_first_use(gitfs.GitProvider)
        raise
    for change in changes:
        setattr(*change)


def _plan_changes(gitfs: ModuleType) -> list[tuple[object, str, Function]]:
    """Check each function's signature, and return the ``setattr`` arguments that replace it."""
    provider = gitfs.GitProvider
    require(provider, "_get_lock_file", "self", "lock_type")
    require(provider, "_clear_lock", "self", "lock_type")
    methods: list[tuple[type, str, tuple[str, ...], Function]] = [
        (provider, "_lock", ("lock_type", "failhard"), _lock),
        (provider, "clear_lock", ("lock_type",), _clear_lock),
        (provider, "gen_lock", ("lock_type", "timeout", "poll_interval"), _gen_lock),
        (provider, "lock", (), _lock_manually),
        (gitfs.GitBase, "clear_lock", ("remote", "lock_type"), _clear_on_request),
        (gitfs.GitPython, "checkout", ("fetch_on_fail",), _checkout),
        (gitfs.Pygit2, "checkout", ("fetch_on_fail",), _checkout),
    ]
    # Before gitcli had a working tree (Salt 3008.7), its checkout wrote nothing.
    if getattr(getattr(gitfs, "GitCLI", None), "checks_out_to_working_dir", False):
        methods.append((gitfs.GitCLI, "_run_git", ("git_args", "kwargs"), _run_git))
        methods.append((gitfs.GitCLI, "checkout", ("fetch_on_fail",), _checkout))
    changes: list[tuple[object, str, Function]] = [
        (owner, name, _when_on(ours, require(owner, name, "self", *parameters)))
        for owner, name, parameters, ours in methods
    ]
    if hasattr(gitfs, cleanup := "gitfs_finalize_cleanup"):
        changes.append(
            (gitfs, cleanup, _skip_if_our_locks_are_used(require(gitfs, cleanup, "cache_dir")))
        )
    return changes


def _warn_on_first_use(provider: Any) -> None:
    """Log why the part stands down when a provider is created.

    In a program that uses Salt's Python API, that is the only place where we see the options.
    """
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


def _skip_if_our_locks_are_used(stock_cleanup: Function) -> Function:
    """Disable stock's SIGTERM cleanup in a process that has used our locks.

    The cleanup removes lock files while git may still run, and with them the only sign that the
    repository needs a recovery.
    """

    @functools.wraps(stock_cleanup)
    def cleanup(*args: Any, **kwargs: Any) -> None:
        if not (_used_in_this_process and parts.can_run(PART)):
            stock_cleanup(*args, **kwargs)

    return cleanup


def _remote_lock(provider: Any, lock_type: str) -> RemoteLock:
    global _used_in_this_process
    _used_in_this_process = True
    module = importlib.import_module("saltext.hotpath._git_locks")
    lock: RemoteLock = module.RemoteLock(provider, lock_type)
    return lock


def _lock(stock: Function, provider: Any, lock_type: str = "update", failhard: bool = False) -> Any:
    lock = _remote_lock(provider, lock_type)
    try:
        return lock.take()
    except FileExistsError:
        if failhard:
            raise
        return None
    except OSError as error:
        if error.errno != errno.ENOLCK:
            raise lock.log_and_wrap(error) from error
    reason = f"the filesystem of {lock.redacted_path} has no kernel locks"
    parts.stand_down(PART, reason, kind=parts.NO_KERNEL_LOCKS)
    parts.can_run(PART)
    return stock(provider, lock_type, failhard)


def _clear_lock(_: Function, provider: Any, lock_type: str = "update") -> Any:
    return _remote_lock(provider, lock_type).clear(force=_clearing_on_request.get())


@contextlib.contextmanager
def _gen_lock(
    stock: Function, provider: Any, lock_type: str = "update", *args: Any, **kwargs: Any
) -> Iterator[Any]:
    lock = _remote_lock(provider, lock_type)
    with stock(provider, lock_type, *args, **kwargs) as value, lock.abandoning_if_interrupted():
        yield value


def _lock_manually(stock: Function, provider: Any) -> Any:
    locked, errors = stock(provider)
    if locked:
        _remote_lock(provider, "update").make_manual()
    return locked, errors


def _clear_on_request(stock: Function, *args: Any, **kwargs: Any) -> Any:
    token = _clearing_on_request.set(True)
    try:
        return stock(*args, **kwargs)
    finally:
        _clearing_on_request.reset(token)


def _checkout(stock: Function, provider: Any, *args: Any, **kwargs: Any) -> Any:
    # Stock takes no lock if HEAD is right, though a dead holder may have left half of the files.
    _remote_lock(provider, "checkout").wait_or_recover()
    return stock(provider, *args, **kwargs)


def _run_git(stock: Function, provider: Any, git_args: list[str], **kwargs: Any) -> Any:
    result = stock(provider, git_args, **kwargs)
    # Gitcli forces its checkouts, so a failed one has stopped halfway. Gitcli raises no exception
    # for that, so abandon the lock here.
    if result.returncode != 0 and git_args[:1] == ["--work-tree"] and git_args[2:3] == ["checkout"]:
        _remote_lock(provider, "checkout").abandon()
    return result
