"""The winrepo role: our replacement for Salt's ``WinRepo``.

The checkouts are where stock puts them, because ``file_roots`` serves them from there.
"""

from __future__ import annotations

import logging
import os
import shutil
from collections.abc import Iterable

from saltext.hotpath import config
from saltext.hotpath._core import redact
from saltext.hotpath._git import changes, filters
from saltext.hotpath._git.checkout import CheckoutRemote, UnavailableError
from saltext.hotpath._git.options import Options
from saltext.hotpath._git.remote import cache_folder
from saltext.hotpath._git.role import CheckoutRole, remove_other_caches
from saltext.hotpath._native import GitError

log = logging.getLogger(__name__)

#: How many seconds an unused cache is kept. winrepo has no schedule, so updates can be far apart.
_KEEP_UNUSED = 30 * 24 * 3600


class WinRepoRemote(CheckoutRemote):
    name: str
    #: The folder of its checkout, which `WinRepo.init_remotes` sets.
    target = ""

    def __init__(self, opts: config.Opts, options: Options, cache: str | None = None) -> None:
        super().__init__(opts, options, cache)
        last = self.url.rstrip("/").rsplit("/", 1)[-1]
        self.name = self.name or (last[:-4] if last.lower().endswith(".git") else last)
        if {"", ".", ".."} & set(self.name.split("/")):
            options.refuse(f"its name, {self.name!r}, is not a folder under the winrepo directory")

    def checkout(self, fetch_on_fail: bool = True) -> str | None:
        try:
            found = self.resolve_or_withdraw(self.target, fetch=fetch_on_fail)
            if found is None:
                return None
            if not filters.stock_checkout(self, found.commit):
                self.native.export(found.commit, self.target)
        except (UnavailableError, GitError) as error:
            # The error may name the checkout's folder, which is named after the end of the URL.
            cause = redact.text(str(error), [self.options.written])
            log.error("Failed to checkout winrepo remote '%s': %s", self.id, cause)
            return None
        self.log_warnings()
        changes.release(self.opts, self.native.folder)
        return self.target


class WinRepo(CheckoutRole[WinRepoRemote]):
    role = "winrepo"
    remote_class = WinRepoRemote

    def _cache_folder(self) -> str:
        """Keep the cache out of winrepo's `cache_root`, which is served to minions."""
        return cache_folder(self.opts)

    def init_remotes(
        self, remotes: Iterable[object], *args: Iterable[str], **kwargs: Iterable[str]
    ) -> None:
        super().init_remotes(remotes, *args, **kwargs)
        self.winrepo_dirs: dict[str, str] = {}
        self._has_fetched = False
        for remote in self.remotes:
            remote.target = os.path.join(self.cache_root, remote.name, "_")

    def fetch_remotes(self, remotes: object = None) -> bool:
        self._has_fetched = not remotes
        return super().fetch_remotes(remotes)

    def checkout(self, fetch_on_fail: bool = True) -> None:
        fetch = fetch_on_fail and not self._has_fetched
        self.winrepo_dirs = {
            remote.id: remote.target for remote in self.remotes if remote.checkout(fetch)
        }

    def clear_old_remotes(self) -> bool:
        """Remove the folders in the winrepo directory that belong to no remote, for ``clean``."""
        remove_other_caches(self.cache, self.role, self.remotes, _KEEP_UNUSED)
        kept = {
            "hash",
            "refs",
            "links",
            "work",
            *(remote.name.split("/")[0] for remote in self.remotes),
        }
        names = os.listdir(self.cache_root) if os.path.isdir(self.cache_root) else []
        paths = (os.path.join(self.cache_root, name) for name in names if name not in kept)
        old = [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]
        for path in old:
            shutil.rmtree(path)
        return bool(old)
