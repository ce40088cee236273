"""A remote's place in stock's cache, for a role that we serve in place of GitPython or gitcli.

Such a site may have locks there, and extensions that use the clone. So the lock file still counts,
and the clone is brought up to date whenever something asks for it.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import salt.utils.gitfs
from salt.exceptions import FileserverConfigError

from saltext.hotpath import config
from saltext.hotpath._core import compat, log_once, parts, redact, store
from saltext.hotpath._git import Declared, transports
from saltext.hotpath._git.configured import stock_lock_files
from saltext.hotpath._git.options import Options
from saltext.hotpath._native import FetchReason, GitFetchPool, GitLock, GitLockHolder, GitRemote

log = logging.getLogger(__name__)

#: The attributes of a stock remote that its class does not list.
_INSTANCE_ATTRIBUTES = (
    *("repo", "gitdir", "new", "saltenv", "saltenv_revmap", "global_saltenv", "git_version"),
    *("_cachedir", "_linkdir", "_salt_working_dir", "_root", "_mountpoint"),
)

#: How many seconds to wait for another process's fetch into the same clone.
_FETCH_WAIT = 20

#: The entries that stock has refused. Each attempt would log that again.
_refused: set[str] = set()


def unlocked(jobs: Sequence[tuple[R, FetchReason]]) -> list[tuple[R, FetchReason]]:
    """Return the updates that no lock in stock's cache stops, and log the others."""
    locked = set()
    for remote, reason in jobs:
        clone = None if reason.is_import else remote.stock_clone
        if clone and reason in (FetchReason.SCHEDULED, FetchReason.EXPLICIT):
            clone.prepare_for_locks()
        if clone and (holder := clone.lock_holder()):
            locked.add(remote.native.folder)
            log.warning(
                "Update lock file is present for %s remote '%s' in stock's cache, skipping: %s. "
                "To remove it, run 'salt-run cache.clear_git_lock %s type=update'.",
                *(remote.role, remote.id, holder, remote.role),
            )
    return [job for job in jobs if job[0].native.folder not in locked]


def _is_stock_attribute(name: str) -> bool:
    classes = salt.utils.gitfs.GIT_PROVIDERS.values()
    return name in _INSTANCE_ATTRIBUTES or (
        not name.startswith("__") and any(hasattr(stock, name) for stock in classes)
    )


class WithStockClone:
    """The base of our remotes. An attribute that only stock's remotes have comes from the clone."""

    role: str
    id: str
    native: GitRemote
    #: None unless stock would serve the role with GitPython or gitcli.
    stock_clone: StockClone | None = None

    def stock_remote(self) -> Any:
        """Return stock's object for this remote, or None."""
        role = self.stock_clone and self.stock_clone.role()
        return role and role.remotes[0]

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if self.stock_clone and _is_stock_attribute(name) and (stock := self.stock_remote()):
                return getattr(stock, name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


R = TypeVar("R", bound=WithStockClone)


class StockClone:
    def __init__(self, remote: Any, cache_root: str) -> None:
        self._opts: config.Opts = remote.opts
        self._options: Options = remote.options
        self._native: GitRemote = remote.native
        self._cache_root = cache_root
        self._lock_folder = os.path.join(cache_root, "work", remote.stock_name())
        #: The folder in that, whose lock stock's scheduled update takes.
        self._main_folder = remote.main_ref if remote.id.startswith("__env__") else "_"
        self._role: Any = None
        #: When our cache was filled with what the clone is known to have.
        self._current_as_of: float | None = None

    @classmethod
    def of(cls, remote: Any, cache_root: str) -> StockClone | None:
        """Return the clone of one of our remotes, if stock would run git for it."""
        if not transports.stock_would_run_git(remote.role, remote.opts):
            return None
        # With on-demand pillar, a minion chooses the name.
        if (name := remote.stock_name()).startswith("/") or ".." in name.split("/"):
            return None
        return cls(remote, cache_root)

    def lock_path(self) -> str:
        """Create the folder of the update lock, and return the lock's path."""
        folder = os.path.join(self._lock_folder, self._main_folder)
        os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, "update.lk")

    def prepare_for_locks(self) -> None:
        """Create the folder in which a script expects to be able to set a lock."""
        if not store.is_guest(self._opts):
            with contextlib.suppress(OSError):
                self.lock_path()

    def remove_locks(self) -> bool:
        """Remove the update locks, and then also our cache's. Return whether stock had any."""
        paths = stock_lock_files(self._lock_folder)
        for path in (*paths, self._native.lock_path()) if paths else ():
            Path(path).unlink(missing_ok=True)
        return bool(paths)

    def lock_holder(self) -> GitLockHolder | None:
        """Return the holder of a lock that stops this remote's updates."""
        is_global = bool(self._opts.get(f"{self._options.role}_global_lock", True))
        for path in stock_lock_files(self._lock_folder):
            with contextlib.suppress(OSError):
                holder = GitLock(path, global_lock=is_global).holder()
                # Without git_locks, stock's manual lock looks like that of a dead process.
                if holder and not (holder.state == "dead" and parts.is_on("git_locks", self._opts)):
                    return holder
        return None

    def role(self) -> Any:
        """Return stock's role object for this remote alone, fetched and checked out, or None."""
        # Stock verifies no signature.
        if self._options.signers():
            return None
        # Without GitPython, winrepo's runner uses no provider. gitcli would check out elsewhere.
        if self._options.role == "winrepo" and transports.stock_provider() == "gitcli":
            return None
        self._role = self._role or self._construct()
        filled = self._native.last_filled()
        if self._role and self._current_as_of != filled:
            is_current = self._refresh(self._role.remotes[0], filled)
            if self._options.role != "gitfs":
                self._role.checkout(fetch_on_fail=False)
            self._current_as_of = filled if is_current else None
        return self._role

    def has_failed(self) -> bool:
        """Return whether the last call of `role` could not bring the clone up to date."""
        return self._current_as_of is None

    def _construct(self) -> Any:
        options, stock = self._options, salt.utils.gitfs
        if (key := store.digest((options.role, options.entry))) in _refused:
            return None
        base = {"git_pillar": stock.GitPillar, "winrepo": stock.WinRepo}.get(options.role)
        members = {"role": options.role, "write_remote_map": lambda _: None}
        # Stock's constructor would empty the cache after an upgrade of Salt, with its locks.
        role: Any = object.__new__(type("Stock", (base or stock.GitBase,), members))
        role.opts, role.cache_root = dict(self._opts), self._cache_root
        # Stock also fetches by itself, as when a minion creates the clone.
        limited = {"_fetch": lambda remote: self._fetch(remote)}
        providers = stock.GIT_PROVIDERS.items()
        role.git_providers = {name: type(cls.__name__, (cls,), limited) for name, cls in providers}
        role.remotes = []
        declared = options.declared
        if not declared.per_remote_overrides:
            declared = Declared.of(**compat.fixed_git_options(options.role))
        with contextlib.suppress(FileserverConfigError, AttributeError):
            role.verify_provider()
            role.init_remotes([copy.deepcopy(options.entry)], *declared)
        if role.remotes:
            return role
        _refused.add(key)
        log_once.warning(f"Stock Salt cannot keep a clone of {options.role} remote '{options.id}'")
        return None

    def _refresh(self, remote: Any, filled: float) -> bool:
        """Fetch into stock's clone, once after each change of our cache. Return if it is current.

        Its callers are readers. So after a failure, theirs or that of our own update, they leave
        the remote alone until our next update has succeeded.
        """
        marker, health = Path(remote.gitdir, "hotpath.json"), self._native.health()
        current, failed = {"filled": filled}, {"failed_after": health.last_success}
        try:
            if (state := store.read(marker)) in (current, failed) or health.failing_since:
                return state == current
            holder = self.lock_holder()
            wait = _FETCH_WAIT if holder is None or holder.state == "running" else 0
            with remote.gen_lock("update", timeout=wait, poll_interval=0.05):
                if (state := store.read(marker)) in (current, failed):
                    return state == current
                has_fetched = self._fetch(remote)
                # The master's user could not read a file of root's.
                if not store.is_guest(self._opts):
                    store.write(marker, current if has_fetched else failed)
                if filled:
                    # Otherwise our cache would be filled from this clone, as the newer of the two.
                    with contextlib.suppress(FileNotFoundError):
                        os.utime(Path(remote.gitdir, "FETCH_HEAD"), (filled - 1, filled - 1))
                return has_fetched
        except Exception as error:
            log_once.warning(self._out_of_date(redact.provider_text(str(error), remote)))
            return False

    def _fetch(self, remote: Any) -> bool:
        """Stand in for stock's ``_fetch``, which has no time limit. The caller has the lock."""
        depth = self._options.depth() if remote.provider == "gitcli" else 0
        job = (self._native, FetchReason.stock_clone(remote._cachedir, depth), None)
        reports = []
        with contextlib.closing(GitFetchPool([job], 1)) as pool:
            while (ended := pool.advance()) is not None:
                reports += ended
        if reports[0].outcome != "failed":
            return True
        log.warning("%s", self._out_of_date(reports[0].message))
        # A git that was killed during its download has left these.
        for pattern in ("shallow.lock", "objects/pack/tmp_pack_*"):
            for path in Path(remote.gitdir).glob(pattern):
                path.unlink(missing_ok=True)
        return False

    def _out_of_date(self, cause: str) -> str:
        role, shown = self._options.role, self._options.id
        return f"Stock's clone of {role} remote '{shown}' may be out of date: {cause}"
