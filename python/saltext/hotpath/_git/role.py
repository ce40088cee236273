"""The base class of the three roles, with the methods of Salt's ``GitBase`` that Salt calls.

A role is Salt's word for one use of git: ``gitfs``, ``git_pillar`` or ``winrepo``.
"""

from __future__ import annotations

import abc
import contextlib
import fnmatch
import os
import shutil
import time
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, TypeVar

from saltext.hotpath import config
from saltext.hotpath._git import NAME, Declared
from saltext.hotpath._git.checkout import CheckoutRemote
from saltext.hotpath._git.entries import usable
from saltext.hotpath._git.options import Options
from saltext.hotpath._git.remote import Messages, Remote, cache_folder, run_updates, update
from saltext.hotpath._git.stock_clone import StockClone
from saltext.hotpath._native import FetchReason, GitLock, GitLockHolder, GitRemote

R = TypeVar("R", bound=Remote)
C = TypeVar("C", bound=CheckoutRemote)


class GitRole(abc.ABC, Generic[R]):
    provider = NAME
    role: ClassVar[str]
    remote_class: type[R]

    def __init__(
        self,
        opts: config.Opts,
        entries: Iterable[object],
        cache_root: str | None = None,
        declared: Declared | None = None,
    ) -> None:
        self.opts = opts
        #: Stock's cache, and where winrepo's checkouts go.
        self.cache_root = cache_root or os.path.join(opts["cachedir"], self.role)
        self.cache = self._cache_folder()
        self.init_remotes(entries, *(declared or ()))

    def _cache_folder(self) -> str:
        """Return our cache's root. A caller with its own `cache_root` stays out of the master's."""
        usual = os.path.join(self.opts["cachedir"], self.role)
        if os.path.normpath(self.cache_root) == os.path.normpath(usual):
            return cache_folder(self.opts)
        return os.path.join(self.cache_root, "hotpath")

    def init_remotes(
        self, remotes: Iterable[object], *args: Iterable[str], **kwargs: Iterable[str]
    ) -> None:
        opts, declared = self.opts, Declared.of(*args, **kwargs)
        self.remotes = [
            self.remote_class(opts, Options(self.role, opts, entry, declared), self.cache)
            for entry in usable(self.role, opts, remotes)
        ]
        for remote in self.remotes:
            remote.expose_options()
            remote.stock_clone = StockClone.of(remote, self.cache_root)
        self._reject_duplicates()
        clones = ((remote, self._import_source(remote)) for remote in self.remotes)
        imports = [(remote, FetchReason.import_from(clone)) for remote, clone in clones if clone]
        for _ in run_updates(opts, imports):
            pass

    def _import_source(self, remote: R) -> str | None:
        """Return stock's clone if that is newer, or the cache itself if it awaits verification."""
        clone, native = remote.newer_stock_clone(self.cache_root), remote.native
        if not clone and remote.connection.signers and native.last_filled():
            return native.folder if native.revision() is None else None
        return clone

    def _reject_duplicates(self) -> None:
        """Refuse duplicate remotes as stock does, so that the config can be switched back."""
        seen = set()
        for remote in self.remotes:
            if remote.branch == "__env__":
                continue
            key = remote.name or remote.options.written
            if key in seen:
                remote.options.refuse("it conflicts with another. Give each a 'name' of its own")
            seen.add(key)

    def _select(self, wanted: Any) -> list[R]:
        """Return the remotes that `wanted` names: by name, by URL, or by ``(id, name)``."""
        if not wanted:
            return self.remotes
        items = wanted if isinstance(wanted, (list, tuple)) else str(wanted).split(",")
        keys = {
            tuple(item) if isinstance(item, (list, tuple)) else str(item).strip() for item in items
        }
        return [
            remote
            for remote in self.remotes
            if keys
            & {
                remote.name,
                remote.url,
                (remote.id, remote.name),
                (remote.options.written, remote.name),
            }
        ]

    def fetch_remotes(self, remotes: Any = None) -> bool:
        return any(update(self.opts, self._select(remotes), FetchReason.EXPLICIT).values())

    @abc.abstractmethod
    def clear_old_remotes(self) -> bool:
        """Remove the files of remotes that have left the config. Return whether there were any."""

    def lock(self, remote: object = None) -> Messages:
        return self._for_each(remote, Remote.lock)

    def clear_lock(self, remote: object = None, lock_type: str = "update") -> Messages:
        # There are no checkout or mountpoint locks.
        return self._for_each(remote, Remote.break_lock) if lock_type == "update" else ([], [])

    def _for_each(self, pattern: object, action: Callable[[Remote], Messages]) -> Messages:
        results = [
            action(remote)
            for remote in self.remotes
            if fnmatch.fnmatch(remote.url, str(pattern or "*"))
        ]
        successes = [message for messages, _ in results for message in messages]
        return successes, [error for _, errors in results for error in errors]

    def clear_cache(self) -> list[str]:
        """Remove stock's cache as well as ours, which would otherwise be imported from it again."""
        errors = []
        stock_lists = os.path.join(self.opts["cachedir"], "file_lists", self.role)
        ours = GitRemote.role_folder(self.cache, self.role)
        for folder in (self.cache_root, stock_lists, ours):
            try:
                shutil.rmtree(folder)
            except FileNotFoundError:
                pass
            except OSError as error:
                errors.append(f"Unable to delete {folder}: {error}")
        return errors


class CheckoutRole(GitRole[C]):
    def update(self, remotes: Any = None) -> None:
        self.fetch_remotes(remotes)

    def do_checkout(self, repo: C, fetch_on_fail: bool = True) -> str | None:
        return repo.checkout(fetch_on_fail)


def remove_other_caches(
    root: str, role: str, remotes: Iterable[Remote], idle_for: float = 0
) -> bool:
    """Remove the caches of `role` that belong to none of `remotes`. Return whether there were any.

    A cache stays if it is locked, or if it has changed in the last `idle_for` seconds.
    """
    folder = GitRemote.role_folder(root, role)
    found = (
        {os.path.join(folder, name) for name in os.listdir(folder)} if os.path.isdir(folder) else ()
    )
    removed = False
    for cache in set(found) - {remote.native.folder for remote in remotes}:
        with contextlib.suppress(OSError):
            if idle_for and time.time() - os.path.getmtime(cache) < idle_for:
                continue
            taken = GitLock(os.path.join(cache, "update.lk")).acquire()
            if not isinstance(taken, GitLockHolder):
                shutil.rmtree(cache, ignore_errors=True)
                taken.release()
                removed = True
    return removed
