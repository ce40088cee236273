"""Adapts the native git lock to Salt's providers: their options, messages and exceptions."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any

from salt.exceptions import GitLockError

from saltext.hotpath._core import alerts, compat, redact
from saltext.hotpath._git_locks import working_tree
from saltext.hotpath._native import GitLock, GitLockGuard, GitLockHolder

log = logging.getLogger(__name__)

#: Seconds to wait for a checkout in progress. Salt allows five seconds for a whole checkout.
_CHECKOUT_WAIT_TIMEOUT = 2

#: What Salt's ``clear_lock`` returns: the messages of success, and those of failure.
ClearResult = tuple[list[str], list[str]]


class RemoteLock:
    """One lock (update, checkout or mountpoint) of one remote, as used by the calling thread."""

    def __init__(self, provider: Any, lock_type: str) -> None:
        self._provider = provider
        self._type = lock_type
        self.path: str = provider._get_lock_file(lock_type)
        # Salt takes and releases a lock in separate calls, so the guards are stored on the
        # provider.
        self._guards: dict[tuple[int, str], GitLockGuard]
        self._guards = vars(provider).setdefault("_hotpath_guards", {})
        self._key = (threading.get_ident(), lock_type)

    def __str__(self) -> str:
        remote = f"{self._provider.role} remote {self._remote!r}"
        return f"{self._type} lock of {remote} ({self.redacted_path})"

    @property
    def redacted_path(self) -> str:
        return self._redact_path(self.path)

    def _redact_path(self, path: object) -> str:
        # Salt names a winrepo remote's folder after the end of its URL, including any query string.
        may_hold_secret = self._provider.role == "winrepo"
        return self._redact(path) if may_hold_secret else str(path)

    def _redact(self, message: object) -> str:
        return redact.provider_text(str(message), self._provider)

    @property
    def _remote(self) -> str:
        return redact.remote(str(self._provider.id))

    def take(self) -> str:
        """Take the lock and return stock's message, or raise `FileExistsError`."""
        outcome = self._native_lock().acquire()
        if isinstance(outcome, GitLockHolder):
            self._log_busy(outcome)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.path)
        try:
            self._recover(outcome)
        except BaseException:
            outcome.abandon()
            raise
        self._guards[self._key] = outcome
        log.debug("Took the %s", self)
        return compat.git_lock_set_message(self._provider, self._type)

    def log_and_wrap(self, error: OSError) -> Exception:
        """Log `error`, and return it as the `GitLockError` that Salt's callers handle."""
        message = f"Cannot take the {self}: {self._redact_path(error.strerror)}"
        log.error("%s", message)
        wrapped: Exception = GitLockError(error.errno, message)
        return wrapped

    def make_manual(self) -> None:
        if guard := self._guards.pop(self._key, None):
            guard.make_manual()

    @contextlib.contextmanager
    def abandoning_if_interrupted(self) -> Iterator[None]:
        """Abandon the lock if the block is interrupted, so that the next holder does a recovery."""
        was_index_locked = self._is_index_locked()
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            # While it unwinds, `subprocess` may kill git, which then leaves its lock files behind.
            self.abandon()
            raise
        except Exception:
            # A failed checkout may have written half of the files. In winrepo, though, git may just
            # have refused to overwrite an operator's edits, and a recovery would discard them. So
            # there only a new index.lock, the sign of a killed git, counts as an interruption.
            was_killed = self._is_index_locked() and not was_index_locked
            if self._type == "checkout" and (was_killed or self._provider.role != "winrepo"):
                self.abandon()
            raise

    def _is_index_locked(self) -> bool:
        git_dir = getattr(self._provider, "gitdir", None)
        is_checkout = self._type == "checkout" and git_dir is not None
        return is_checkout and os.path.exists(f"{git_dir}/index.lock")

    def abandon(self) -> None:
        """Release the kernel lock but leave the file, as a crash would."""
        if guard := self._guards.get(self._key):
            guard.abandon()
            # Salt calls `clear` next. Without a guard, that sees a dead holder's file and recovers
            # at once. A checkout keeps its guard, which leaves the recovery to the next holder,
            # because our git may still be writing to the working tree.
            if self._type != "checkout":
                del self._guards[self._key]

    def clear(self, *, force: bool) -> ClearResult:
        """Remove the lock. Without `force`, leave a lock that someone else may be holding."""
        if self._key in self._guards and not force:
            return self._release()
        try:
            holder = self._native_lock().holder()
            if holder is None:
                return [], []
            if holder.state == "dead":
                # The file is the only sign that the repository needs a recovery, so take the lock,
                # which does the recovery, before removing the file.
                self.take()
                return self._release()
        except FileExistsError:
            return [], []
        except OSError:
            return self._remove_file() if force else ([], [])
        if holder.state != "manual":
            if not force:
                return [], []
            log.warning("Clearing the %s on request, though %s", self, holder)
        return self._remove_file()

    def wait_or_recover(self) -> None:
        """Wait briefly for the current holder, and recover if it or an earlier holder has died."""
        if self._key in self._guards:
            return
        lock = self._native_lock()
        # If Salt turns out to need the lock, it will get the same error and report it.
        with contextlib.suppress(GitLockError, OSError):
            holder = lock.holder()
            should_acquire = (
                lock.needs_recovery() if holder is None else holder.state != "elsewhere"
            )
            if should_acquire:
                with self._provider.gen_lock(
                    self._type, _CHECKOUT_WAIT_TIMEOUT, poll_interval=0.05
                ):
                    pass

    def _native_lock(self) -> GitLock:
        provider = self._provider
        return GitLock(
            self.path,
            machine_id=compat.git_machine_id(provider),
            # Salt has no such option for winrepo.
            global_lock=bool(provider.opts.get(f"{provider.role}_global_lock", True)),
            git_dir=getattr(provider, "gitdir", None),
        )

    def _release(self) -> ClearResult:
        guard = self._guards.pop(self._key)
        try:
            return self._remove_file() if guard.is_held() else ([], [])
        finally:
            guard.release()

    def _remove_file(self) -> ClearResult:
        """Remove the file with stock's method, to get stock's messages. It takes no semaphore."""
        cleared: ClearResult = self._provider._clear_lock(self._type)
        return cleared

    def _log_busy(self, holder: GitLockHolder) -> None:
        # A busy update lock means a skipped update, so always warn. Salt retries the other locks
        # many times a second, so warn only once for each holder.
        reported = vars(self._provider).setdefault("_hotpath_reported", {})
        should_warn = self._type == "update" or reported.get(self._type) != holder.pid
        reported[self._type] = holder.pid
        log.log(
            logging.WARNING if should_warn else logging.DEBUG, "The %s is taken: %s", self, holder
        )

    def _recover(self, guard: GitLockGuard) -> None:
        """Report what the acquisition cleaned up, and restore a half-written working tree."""
        if guard.predecessor:
            log.warning("Recovered the %s: %s", self, guard.predecessor)
            lock = {"role": self._provider.role, "remote": self._remote, "type": self._type}
            dead = {"pid": guard.predecessor.pid, "age": guard.predecessor.age}
            data = {**lock, "path": self.redacted_path, **dead}
            alerts.fire(self._provider.opts, "git/lock/recovered", self.path, data)
        if guard.removed_git_locks:
            names = [self._redact_path(path) for path in guard.removed_git_locks]
            log.warning("Removed an interrupted git's lock files under the %s: %s", self, names)
        for path, pid in guard.kept_git_locks:
            name = self._redact_path(path)
            log.warning("Kept %s under the %s: git process %d may own it", name, self, pid)
        was_interrupted = (
            guard.predecessor or guard.removed_git_locks or guard.finished_deferred_recovery
        )
        if self._type == "checkout" and was_interrupted:
            try:
                working_tree.restore(self._provider)
            except Exception as error:
                cause = self._redact(error)
                log.error("Cannot restore the working tree under the %s: %s", self, cause)
