"""The git_pillar role: our replacement for Salt's ``GitPillar``."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable
from typing import NamedTuple

from saltext.hotpath import config
from saltext.hotpath._git import Declared, configured, scope, signers
from saltext.hotpath._git.changes import ANY_SALTENV, View
from saltext.hotpath._git.checkout import CheckoutRemote, UnavailableError
from saltext.hotpath._git.entries import git_blocks
from saltext.hotpath._git.filters import stock_pillar
from saltext.hotpath._git.remote import Fetched, cache_folder, update
from saltext.hotpath._git.role import CheckoutRole, remove_other_caches
from saltext.hotpath._native import FetchReason, GitError, GitRemote, GitSnapshot

log = logging.getLogger(__name__)

#: On-demand pillar uses remotes that are in no config. Their caches are kept for this many seconds.
_KEEP_UNCONFIGURED = 24 * 3600


class Layout(NamedTuple):
    """Which part of a commit goes where in a snapshot."""

    root: str
    mountpoint: str
    #: Keeps equal snapshots apart, because Salt identifies pillar remotes by their folders.
    label: str


class PillarRemote(CheckoutRemote):
    def identity(self) -> str:
        # Entries that differ only in name or root share a cache, and so a commit.
        shared = f"{GitRemote.without_login(self.options.written)}\n{self.connection.refspecs}"
        if self._has_signers_of_first_entry():
            return shared
        return f"{shared}\n{self.connection.signers and self.connection.signers.files}"

    def _has_signers_of_first_entry(self) -> bool:
        """Return False if the config's first entry for this branch and URL has other signers."""
        if self.opts.get(config.GIT_REMOTES.key):
            own = GitRemote.without_login(self.options.written)
            for entry in configured.entries(self.role, configured.without_on_demand(self.opts)):
                if GitRemote.without_login(signers.written(entry)) == own:
                    return signers.of_entry(self.role, self.opts, entry) == self.connection.signers
        return True

    def _requested_env(self) -> str:
        return str(self.opts.get("pillarenv") or self.opts.get("saltenv") or "base")

    def get_checkout_target(self) -> str:
        if self.branch != "__env__":
            return self.branch
        requested_env = self._requested_env()
        return self.all_saltenvs or (self.base if requested_env == "base" else requested_env)

    def pillarenv(self) -> str:
        """Return the pillar environment that this remote is part of."""
        if self.branch == "__env__" and self.all_saltenvs:
            return self._requested_env()
        target = self.get_checkout_target()
        is_base = target == self.base or self.branch == "HEAD"
        return self.options.text("env") or ("base" if is_base else target)

    def views(self) -> list[View]:
        def view(saltenv: str | None, ref: str | None) -> View:
            kinds = self._ref_types_for(ref or "", configured=ref is not None)
            return View(saltenv, ref, self.fallback, kinds, self.root(), self.mountpoint())

        if self.branch != "__env__":
            saltenv = self.pillarenv()
            return [view(ANY_SALTENV if saltenv == "__env__" else saltenv, self.branch)]
        if self.all_saltenvs:
            return [view("base", self.all_saltenvs), view(ANY_SALTENV, self.all_saltenvs)]
        env = None if self.options.text("env") == "__env__" else self.options.text("env")
        by_name = view(env, None)._replace(excluded=["base", self.base])
        others = [view(env or ANY_SALTENV, self.fallback)] if self.fallback else []
        return [view(env or "base", self.base), *others, by_name]

    def _layout(self) -> Layout:
        return Layout(self.root(), self.mountpoint(), f"{self.name} {self.options.text('env')}")

    def snapshot(self, compile_: scope.PillarCompile, *, fetch: bool) -> GitSnapshot | None:
        """Return the snapshot of this remote's ref or, if that fails, the last good snapshot."""
        ref = self.get_checkout_target()
        key = (self.native.folder, ref, self.fallback)
        try:
            snapshot = self._newest(compile_, key, fetch=fetch)
        except (UnavailableError, GitError) as error:
            resolved_ref, _ = compile_.commits.get(key, (ref, None))
            snapshot = self._last_good(resolved_ref, str(error))
            if snapshot is None:
                if isinstance(error, UnavailableError):
                    raise
                self.repair_cache(error)
                compile_.commits.pop(key, None)
                snapshot = self._newest(compile_, key, fetch=False)
        if snapshot is not None:
            compile_.snapshots.append((self.id, snapshot))
        return snapshot

    def _newest(
        self, compile_: scope.PillarCompile, key: tuple[str, str, str | None], *, fetch: bool
    ) -> GitSnapshot | None:
        ref = self.get_checkout_target()
        is_own = self.branch != "__env__" or ref in (self.base, self.all_saltenvs)
        found = compile_.commits.get(key) or self.resolve(ref, configured=is_own, fetch=fetch)
        if found is None:
            return None
        compile_.commits[key] = found
        resolved_ref, commit = found
        snapshot = self.native.snapshot(resolved_ref, commit, self._layout())
        self.log_warnings()
        if snapshot is None:
            log.error("Root path '%s' not present in git_pillar remote '%s'", self.root(), self.id)
        return snapshot

    def _last_good(self, ref: str, error: str) -> GitSnapshot | None:
        try:
            snapshot = self.native.last_snapshot(ref, self._layout())
        except UnicodeError:
            return None
        if snapshot is not None:
            log.warning(
                "git_pillar remote '%s' serves the last good commit of %r, which may be out of "
                "date, since its newest cannot be checked out: %s",
                *(self.id, ref, error),
            )
        return snapshot

    def checkout(self, fetch_on_fail: bool = True) -> str | None:
        """Return the snapshot's folder, which stays pinned until the next call on this object."""
        compile_ = scope.pillar_compile.get() or scope.PillarCompile()
        try:
            self._pinned = self.snapshot(compile_, fetch=fetch_on_fail)
        except (UnavailableError, GitError) as error:
            log.error("Failed to checkout git_pillar remote '%s': %s", self.id, error)
            return None
        if stock := stock_pillar(self, compile_):
            return stock.remotes[0].check_root() or None
        return self._pinned and os.path.join(self._pinned.path, self.mountpoint()).rstrip("/")


class GitPillar(CheckoutRole[PillarRemote]):
    role = "git_pillar"
    remote_class = PillarRemote

    def __init__(
        self,
        opts: config.Opts,
        entries: Iterable[object],
        cache_root: str | None = None,
        declared: Declared | None = None,
    ) -> None:
        super().__init__(opts, entries, cache_root, declared)
        #: Each snapshot's folder and its environment. They are pinned while this object lives.
        self.pillar_dirs: dict[str, str] = {}
        self.pillar_linked_dirs: list[str] = []
        self._snapshots: list[GitSnapshot] = []
        self._has_fetched = False

    def checkout(self, fetch_on_fail: bool = True) -> None:
        self.pillar_dirs, self.pillar_linked_dirs, self._snapshots = {}, [], []
        compile_ = scope.pillar_compile.get() or scope.PillarCompile()
        # Salt skips the remotes of other environments, so they must not delay or fail this compile.
        pillarenv = self.opts.get("pillarenv")
        remotes = [
            remote
            for remote in self.remotes
            if not pillarenv or remote.pillarenv() in (pillarenv, "__env__")
        ]
        # A masterless minion has just fetched.
        fetch = fetch_on_fail and not self._has_fetched
        new = [remote for remote in remotes if fetch and remote.native.revision() is None]
        update(self.opts, new, FetchReason.EMPTY_CACHE)
        for remote in remotes:
            try:
                self._add(remote, compile_, fetch=fetch and remote not in new)
            except (UnavailableError, GitError) as error:
                compile_.fail(f"git_pillar remote '{remote.id}' has no commit to serve: {error}")

    def fetch_remotes(self, remotes: object = None) -> bool:
        is_masterless = self.opts.get("__role") == "minion"
        self._has_fetched = is_masterless and not remotes
        # During a compile on a master this is on-demand pillar, which no schedule covers. It
        # fetches if it can do so without waiting.
        is_reader = scope.pillar_compile.get() is not None and not is_masterless
        reason = FetchReason.OPPORTUNISTIC if is_reader else FetchReason.EXPLICIT
        return any(update(self.opts, self._select(remotes), reason).values())

    def clear_old_remotes(self) -> bool:
        # Unknown caches are kept for a while: they may belong to another git ext_pillar.
        return remove_other_caches(self.cache, self.role, self.remotes, _KEEP_UNCONFIGURED)

    def _add(self, remote: PillarRemote, compile_: scope.PillarCompile, *, fetch: bool) -> None:
        snapshot = remote.snapshot(compile_, fetch=fetch)
        if stock := stock_pillar(remote, compile_):
            self.pillar_dirs.update(stock.pillar_dirs)
            self.pillar_linked_dirs += stock.pillar_linked_dirs
        elif snapshot is not None:
            self._snapshots.append(snapshot)
            self.pillar_dirs[snapshot.path] = remote.pillarenv()
            if remote.mountpoint():
                self.pillar_linked_dirs.append(snapshot.path)


def configured_blocks(opts: config.Opts) -> list[list[object]]:
    """Return the remotes of each git ``ext_pillar``."""
    return git_blocks(opts.get("ext_pillar"))


def update_on_schedule(opts: config.Opts, pillars: Iterable[GitPillar]) -> None:
    """Update the remotes of all of a master's git ``ext_pillar`` entries, in parallel."""
    remotes = [remote for pillar in pillars for remote in pillar.remotes]
    remove_other_caches(cache_folder(opts), GitPillar.role, remotes, _KEEP_UNCONFIGURED)
    update(opts, remotes, FetchReason.SCHEDULED)


def update_on_request(opts: config.Opts, branch: object, repo: object) -> dict[str, Fetched]:
    """Update, in parallel, the remotes that the arguments of ``git_pillar.update`` select."""
    remotes = [
        remote
        for block in configured_blocks(opts)
        for remote in GitPillar(opts, block).remotes
        if branch in (None, remote.branch) and repo in (None, remote.url, remote.name)
    ]
    return update(opts, remotes, FetchReason.EXPLICIT)
