"""What the three roles share: the part of Salt's ``GitBase`` that the rest of Salt calls."""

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
from saltext.hotpath._git.remote import Messages, Remote, cache_folder, update, updating
from saltext.hotpath._native import GitLock, GitLockHolder, GitRemote

R = TypeVar("R", bound=Remote)
C = TypeVar("C", bound=CheckoutRemote)


class Role(abc.ABC, Generic[R]):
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
        """A caller with a `cache_root` of its own must not share, or clear, the master's cache."""
        usual = os.path.join(self.opts["cachedir"], self.role)
        if os.path.normpath(self.cache_root) == os.path.normpath(usual):
            return cache_folder(self.opts)
        return os.path.join(self.cache_root, "hotpath")

    def init_remotes(
        self, remotes: Iterable[object], *args: Iterable[str], **kwargs: Iterable[str]
    ) -> None:
        opts, declared = self.opts, Declared.of(*args, **kwargs)
        self.remotes = [
            self.remote_class(opts, Options(self.role, opts, it, declared), self.cache)
            for it in usable(self.role, opts, remotes)
        ]
        for remote in self.remotes:
            remote.expose_options()
        self._refuse_namesakes()
        clones = ((it, it.newer_stock_clone(self.cache_root)) for it in self.remotes)
        for _ in updating(opts, [(it, f"import {clone}") for it, clone in clones if clone]):
            pass

    def _refuse_namesakes(self) -> None:
        """Stock refuses these, so the config stays one that can be switched back."""
        seen = set()
        for remote in self.remotes:
            if remote.branch == "__env__":
                continue
            key = remote.name or remote.options.written
            if key in seen:
                remote.options.refuse("it conflicts with another. Give each a 'name' of its own")
            seen.add(key)

    def _chosen(self, wanted: Any) -> list[R]:
        """Return the remotes that `wanted` names: by name, by URL, or by ``(id, name)``."""
        if not wanted:
            return self.remotes
        items = wanted if isinstance(wanted, (list, tuple)) else str(wanted).split(",")
        keys = {tuple(it) if isinstance(it, (list, tuple)) else str(it).strip() for it in items}
        return [
            it
            for it in self.remotes
            if keys & {it.name, it.url, (it.id, it.name), (it.options.written, it.name)}
        ]

    def fetch_remotes(self, remotes: Any = None) -> bool:
        return any(update(self.opts, self._chosen(remotes), "requested").values())

    @abc.abstractmethod
    def clear_old_remotes(self) -> bool:
        """Remove what is left of remotes that the config has lost. Say if there was any."""

    def lock(self, remote: object = None) -> Messages:
        return self._for_each(remote, Remote.lock)

    def clear_lock(self, remote: object = None, lock_type: str = "update") -> Messages:
        # There are no checkout or mountpoint locks.
        return self._for_each(remote, Remote.break_lock) if lock_type == "update" else ([], [])

    def _for_each(self, pattern: object, action: Callable[[Remote], Messages]) -> Messages:
        results = [
            action(it) for it in self.remotes if fnmatch.fnmatch(it.url, str(pattern or "*"))
        ]
        return [it for done, _ in results for it in done], [it for _, bad in results for it in bad]

    def clear_cache(self) -> list[str]:
        """Stock's cache goes too, or ours would be filled from it again."""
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


class CheckoutRole(Role[C]):
    def update(self, remotes: Any = None) -> None:
        self.fetch_remotes(remotes)

    def do_checkout(self, repo: C, fetch_on_fail: bool = True) -> str | None:
        return repo.checkout(fetch_on_fail)


def remove_other_caches(
    top: str, role: str, remotes: Iterable[Remote], idle_for: float = 0
) -> bool:
    """Remove the caches of remotes that are no longer configured, and say if there were any."""
    folder = GitRemote.role_folder(top, role)
    found = {os.path.join(folder, it) for it in os.listdir(folder)} if os.path.isdir(folder) else ()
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
