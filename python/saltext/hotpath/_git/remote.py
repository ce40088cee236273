"""A remote with the interface of Salt's ``GitProvider``, and the functions that update remotes."""

from __future__ import annotations

import base64
import contextlib
import errno
import functools
import glob
import hashlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Optional

import salt.utils.platform
from salt.exceptions import FileserverConfigError, GitLockError

from saltext.hotpath import config
from saltext.hotpath._core import alerts, log_once
from saltext.hotpath._git import NAME, NeedsStockError, changes, entries, refusals, scope
from saltext.hotpath._git.options import Options, normalize_path
from saltext.hotpath._git.stock_clone import WithStockClone, unlocked
from saltext.hotpath._native import (
    FetchReason,
    GitFetchPool,
    GitLock,
    GitLockHolder,
    GitRemote,
    GitReport,
)

log = logging.getLogger(__name__)

#: What Salt's ``fetch`` returns: True if something changed, None if not, and False on failure.
Fetched = Optional[bool]
#: Salt's result of locking or unlocking: messages of success, and error messages.
Messages = tuple[list[str], list[str]]
#: Returns `entries.by_url` for a role. The remotes of one update share it, to group them only once.
EntriesByUrl = Callable[[str], dict[str, list[object]]]


def cache_folder(opts: config.Opts) -> str:
    return os.path.join(opts["cachedir"], "hotpath")


class Remote(WithStockClone):
    provider = NAME

    def __init__(self, opts: config.Opts, options: Options, cache: str | None = None) -> None:
        self.opts = opts
        self.options = options
        self.role = options.role
        #: The redacted remote, which is safe to show, unlike `url`.
        self.id = options.id
        self.url = options.url
        self.branch = options.branch
        self.name = options.text("name") or None
        self.base = options.text("base")
        self.fallback = options.text("fallback") or None
        self.all_saltenvs = options.text("all_saltenvs") or None
        self.ref_types = options.ref_types()
        self.connection = options.connection()
        self.refspecs, self.ssl_verify = self.connection.refspecs, self.connection.ssl_verify
        self.native = GitRemote(
            cache or cache_folder(opts), self.role, self.identity(), self.connection
        )

    def expose_options(self) -> None:
        """Make each option an attribute, as it is on a stock remote."""
        if taken := [name for name in self.options.extras() if hasattr(self, name)]:
            raise NeedsStockError(f"its option '{taken[0]}' is the name of an attribute of ours")
        for name, value in self.options.attributes().items():
            if not hasattr(self, name):
                setattr(self, name, value)

    def identity(self) -> str:
        """Return the text whose hash names the cache. A new password does not change it."""
        return f"{GitRemote.without_login(self.options.written)}\n{self.name}"

    @property
    def main_ref(self) -> str:
        """The ref that is served unless a minion asks for another."""
        follows_minion = self.role == "gitfs" or self.branch == "__env__"
        return (self.all_saltenvs or self.base) if follows_minion else self.branch

    def stock_name(self) -> str:
        """Return the name of this remote's folder in stock's cache."""
        if self.name:
            return self.name
        algorithm: str = self.opts.get("hash_type", "sha256")
        digest = hashlib.new(algorithm, self.options.written.encode()).digest()
        return base64.b64encode(digest).decode().replace("/", "_")

    def newer_stock_clone(self, stock_cache: str) -> str | None:
        """Return stock's clone of this remote, if stock has fetched since we last did."""
        folder = glob.escape(os.path.join(stock_cache, self.stock_name()))
        patterns = ("*/.git", "*/*/.git", "*")
        filled, now, found = self.native.last_filled(), time.time(), []
        for path in (
            path for pattern in patterns for path in glob.glob(f"{folder}/{pattern}/FETCH_HEAD")
        ):
            with contextlib.suppress(OSError):
                status, clone = os.stat(path), os.path.dirname(path)
                # A failed fetch empties this file. Such a clone is old, but better than none.
                succeeded = status.st_size > 0
                if (succeeded and filled < status.st_mtime < now) or (
                    not filled and (succeeded or _has_refs(clone))
                ):
                    found.append((succeeded, status.st_mtime, clone))
        return max(found)[2] if found else None

    def log_warnings(self) -> None:
        # Stock's checkout replaces LFS pointers, and `filters` warns if it cannot.
        has_filters = self.stock_clone is not None and self.role != "gitfs"
        for warning in self.native.take_warnings():
            if not (has_filters and "is a Git LFS pointer" in warning):
                log_once.warning(f"In {self.role} remote '{self.id}', {warning}")

    def root(self, tgt_env: str = "base") -> str:
        return self._path("root", tgt_env)

    def mountpoint(self, tgt_env: str = "base") -> str:
        return self._path("mountpoint", tgt_env)

    def _path(self, option: str, saltenv: str) -> str:
        return normalize_path(self.options.text(option))

    def views(self) -> list[changes.View]:
        """Return how each environment is served. winrepo has one checkout, and no environment."""
        return [changes.View(None, self.branch, self.fallback, self.ref_types, "", "")]

    def announcer(self, reason: FetchReason, by_url: EntriesByUrl) -> changes.Announcer | None:
        """Return what an update announces. Stock's clone has only what stock has served already."""
        # An import of the cache itself applies new signers, which may move refs.
        is_from_stock = reason.is_import and reason != FetchReason.import_from(self.native.folder)
        if is_from_stock or not changes.are_announced(self.opts):
            return None
        described = (
            changes.Entry.of(remote.role, remote.id, remote.name, remote.views())
            for remote in self._sharing_the_cache(by_url)
        )
        return changes.Announcer.of(self.opts, self.role, described)

    def _sharing_the_cache(self, by_url: EntriesByUrl) -> list[Remote]:
        """Return the config's remotes that an update of this one changes.

        A remote that is not in the config stands for itself, unless a minion has named it.
        """
        found = []
        for entry in by_url(self.role).get(GitRemote.without_login(self.options.written), ()):
            with contextlib.suppress(FileserverConfigError):
                found.append(type(self)(self.opts, Options(self.role, self.opts, entry)))
        sharing = [remote for remote in found if remote.native.folder == self.native.folder]
        return sharing or ([] if entries.on_demand_source() else [self])

    def get_cachedir(self) -> str:
        return str(stock.get_cachedir()) if (stock := self.stock_remote()) else self.native.folder

    def get_salt_working_dir(self) -> str:
        stock = self.stock_remote()
        return str(stock.get_salt_working_dir()) if stock else self.native.folder

    def fetch(self) -> Fetched:
        """Update this remote, unless the ``git_pillar.update`` runner has just done so."""
        folder, done = self.native.folder, scope.prefetched.get() or {}
        return (done if folder in done else update(self.opts, [self], FetchReason.EXPLICIT))[folder]

    def _get_lock_file(self, lock_type: str = "update") -> str:
        return (self.stock_clone or self.native).lock_path()

    def _lock(self) -> GitLock:
        return GitLock(self._get_lock_file(), global_lock=self.connection.global_lock)

    def lock(self) -> Messages:
        """Take a manual lock, which stops updates until it is cleared."""
        try:
            taken = self._lock().acquire()
            if isinstance(taken, GitLockHolder):
                log.warning("%s remote '%s' is locked already: %s", self.role, self.id, taken)
                return [], []
            taken.make_manual()
        except OSError as error:
            return [], [f"Unable to set update lock for {self.id}: {error}"]
        return [f"Set update lock for {self._description()}"], []

    @contextlib.contextmanager
    def gen_lock(
        self, lock_type: str = "update", timeout: float = 0, poll_interval: float = 0.5
    ) -> Iterator[bool]:
        """Hold the update lock during a ``with`` block. Other types of lock are not needed."""
        if lock_type != "update":
            yield True
            return
        deadline = time.monotonic() + timeout
        while isinstance(taken := self._lock().acquire(), GitLockHolder):
            if time.monotonic() >= deadline:
                raise GitLockError(errno.EEXIST, f"{self._description()} is locked: {taken}")
            time.sleep(min(poll_interval, timeout))
        try:
            yield True
        finally:
            taken.release()

    def clear_lock(self, lock_type: str = "update") -> Messages:
        """Clear a manual lock, unless this is the call that follows ``git_pillar.update``."""
        if lock_type == "update" and scope.prefetched.get() is None:
            with contextlib.suppress(OSError):
                if (holder := self._lock().holder()) and holder.state == "manual":
                    return self.break_lock()
        return [], []

    def break_lock(self) -> Messages:
        """Remove the update lock's file, whoever holds it."""
        try:
            if not (self.stock_clone and self.stock_clone.remove_locks()):
                os.remove(self.native.lock_path())
        except FileNotFoundError:
            return [], []
        except OSError as error:
            return [], [f"Unable to remove update lock for {self.id}: {error}"]
        return [f"Removed update lock for {self._description()}"], []

    def _description(self) -> str:
        text = f"{self.role} remote '{self.id}'"
        if identify := getattr(salt.utils.platform, "get_machine_identifier", None):
            text += f" on machine_id '{identify().get('machine_id', 'no_machine_id_available')}'"
        return text


def _has_refs(clone: str) -> bool:
    loose = (files for _, _, files in os.walk(os.path.join(clone, "refs")))
    return any(loose) or os.path.exists(os.path.join(clone, "packed-refs"))


def update(opts: config.Opts, remotes: Sequence[Remote], reason: FetchReason) -> dict[str, Fetched]:
    """Update `remotes` in parallel, and return the results by cache folder."""
    ended: dict[str, Fetched] = {}
    for results in run_updates(opts, [(remote, reason) for remote in remotes]):
        ended.update(results)
    return ended


def fetch_history(opts: config.Opts, remotes: Sequence[Remote], commit: str) -> bool:
    """Fetch the whole history, since `commit` may be in it. Return whether any ref has moved."""
    results = update(opts, remotes, FetchReason.UNSHALLOW)
    for remote in remotes:
        if remote.native.may_be_beyond_depth(commit, remote.ref_types):
            log_once.warning(
                f"A commit beyond the depth of {remote.role} remote '{remote.id}' was asked for. "
                "It cannot be served until an update has brought the whole history"
            )
    return any(results.values())


def run_updates(
    opts: config.Opts, jobs: Sequence[tuple[Remote, FetchReason]]
) -> Iterator[dict[str, Fetched]]:
    """Run the updates. Several times a second, yield the newly ended ones' results by folder."""
    asked, jobs = jobs, unlocked(jobs)
    if len(jobs) < len(asked):
        yield {job[0].native.folder: False for job in asked if job not in jobs}
    # Remotes that share a cache are updated once.
    jobs = list({remote.native.folder: (remote, reason) for remote, reason in jobs}.values())
    max_parallel = config.GIT_PARALLEL.read(opts)
    by_url = functools.cache(lambda role: entries.by_url(role, opts))
    pool = GitFetchPool(
        [(remote.native, reason, remote.announcer(reason, by_url)) for remote, reason in jobs],
        max_parallel,
    )
    with contextlib.closing(pool):
        while (ended := pool.advance()) is not None:
            results = {}
            for report in ended:
                remote, reason = jobs[report.index]
                _fire_alerts(remote, report)
                who = (remote.role, remote.id, remote.native.folder)
                refusals.announce(remote.opts, *who, report, repeat=reason == FetchReason.EXPLICIT)
                results[remote.native.folder] = _log_outcome(remote, reason, report)
            yield results


def _fire_alerts(remote: Remote, report: GitReport) -> None:
    def fire(tag: str, subject: str, **data: object) -> None:
        alerts.fire(remote.opts, tag, subject, {"role": remote.role, "remote": remote.id, **data})

    if report.dead_holder:
        (pid, age), path = report.dead_holder, os.path.join(remote.native.folder, "update.lk")
        fire("git/lock/recovered", path, type="update", path=path, pid=pid, age=age)
    if report.started_failing:
        fire("git/remote/failing", remote.native.folder, error=report.message)
    if report.recovered_after is not None:
        fire("git/remote/recovered", remote.native.folder, failed_for=report.recovered_after)


def _log_outcome(remote: Remote, reason: FetchReason, report: GitReport) -> Fetched:
    subject = f"{remote.role} remote '{remote.id}'"
    for notice in report.notices:
        log.warning("Updating %s: %s", subject, notice)
    if report.outcome in ("changed", "unchanged"):
        log.debug("%s is %s", subject, report.outcome)
        return True if report.outcome == "changed" else None
    if reason.is_import:
        log.info("Stock's cache of %s was not imported: %s", subject, report.message)
    elif report.outcome == "locked" and reason == FetchReason.UNSHALLOW:
        log.debug("%s is locked: %s", subject, report.message)
    elif report.outcome == "locked":
        log.warning(
            "Update lock file is present for %s, skipping: %s. To remove it, run "
            "'salt-run cache.clear_git_lock %s type=update'.",
            *(subject, report.message, remote.role),
        )
    else:
        log.error("Error occurred fetching %s: %s", subject, report.message)
    return False
