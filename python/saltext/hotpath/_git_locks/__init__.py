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
from saltext.hotpath._native import GitLock, GitLockHold, GitLockHolder

log = logging.getLogger(__name__)

#: Seconds to wait for a checkout in progress. Salt gives a checkout five in all.
_CHECKOUT_PATIENCE = 2

Cleared = tuple[list[str], list[str]]


class RemoteLock:
    """One lock of one remote, as the calling thread sees it."""

    def __init__(self, provider: Any, lock_type: str) -> None:
        self._provider = provider
        self._type = lock_type
        self.path: str = provider._get_lock_file(lock_type)
        # Salt takes and releases a lock in separate calls, so the provider keeps the holds.
        self._holds: dict[tuple[int, str], GitLockHold]
        self._holds = vars(provider).setdefault("_hotpath_holds", {})
        self._key = (threading.get_ident(), lock_type)

    def __str__(self) -> str:
        remote = f"{self._provider.role} remote {self._remote!r}"
        return f"{self._type} lock of {remote} ({self.shown_path})"

    @property
    def shown_path(self) -> str:
        return self._redact_path(self.path)

    def _redact_path(self, path: object) -> str:
        # Salt names a winrepo remote's folder after the end of its URL, with any query.
        is_revealing = self._provider.role == "winrepo"
        return self._redact(path) if is_revealing else str(path)

    def _redact(self, message: object) -> str:
        return redact.provider_text(str(message), self._provider)

    @property
    def _remote(self) -> str:
        return redact.remote(str(self._provider.id))

    def take(self) -> str:
        """Take the lock and return stock's message, or raise `FileExistsError`."""
        outcome = self._native().acquire()
        if isinstance(outcome, GitLockHolder):
            self._report_busy(outcome)
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), self.path)
        try:
            self._recover(outcome)
        except BaseException:
            outcome.abandon()
            raise
        self._holds[self._key] = outcome
        log.debug("Took the %s", self)
        return compat.git_lock_set_message(self._provider, self._type)

    def failure(self, error: OSError) -> Exception:
        """Log `error`, and return it in the form that Salt's callers handle."""
        message = f"Cannot take the {self}: {self._redact_path(error.strerror)}"
        log.error("%s", message)
        failure: Exception = GitLockError(error.errno, message)
        return failure

    def make_manual(self) -> None:
        if hold := self._holds.pop(self._key, None):
            hold.make_manual()

    @contextlib.contextmanager
    def noticing_interruption(self) -> Iterator[None]:
        """Leave the sign of a death if the work in the block is cut short, though we live on."""
        was_index_locked = self._is_index_locked()
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            # On its way out Python may kill git, which then leaves its lock files behind.
            self.interrupt()
            raise
        except Exception:
            # Git may have stopped halfway. But in winrepo it may also have refused to overwrite
            # an operator's edits, so there only the lock file of a killed git counts.
            was_killed = self._is_index_locked() and not was_index_locked
            if self._type == "checkout" and (was_killed or self._provider.role != "winrepo"):
                self.interrupt()
            raise

    def _is_index_locked(self) -> bool:
        git_dir = getattr(self._provider, "gitdir", None)
        is_checkout = self._type == "checkout" and git_dir is not None
        return is_checkout and os.path.exists(f"{git_dir}/index.lock")

    def interrupt(self) -> None:
        """Let go as a dying holder would, because the work has been cut short."""
        if hold := self._holds.get(self._key):
            hold.abandon()
            # Salt's `clear` comes next, and tidies up after a hold that it does not know. The
            # working tree is left to the next holder, since our git may still be writing to it.
            if self._type != "checkout":
                del self._holds[self._key]

    def clear(self, *, force: bool) -> Cleared:
        """Remove the lock. Without `force`, one that someone else may be using stays."""
        if self._key in self._holds and not force:
            return self._release()
        try:
            holder = self._native().holder()
            if holder is None:
                return [], []
            if holder.state == "dead":
                # Only its file tells that the repository needs tidying.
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

    def see_finished(self) -> None:
        """Give a holder a moment to finish, and recover if it or an earlier one has died."""
        if self._key in self._holds:
            return
        lock = self._native()
        # Salt meets and reports the same obstacle, if it turns out to need the lock.
        with contextlib.suppress(GitLockError, OSError):
            holder = lock.holder()
            is_due = lock.is_untidy() if holder is None else holder.state != "elsewhere"
            if is_due:
                with self._provider.gen_lock(self._type, _CHECKOUT_PATIENCE, poll_interval=0.05):
                    pass

    def _native(self) -> GitLock:
        provider = self._provider
        return GitLock(
            self.path,
            machine_id=compat.git_machine_id(provider),
            # Salt has no such option for winrepo.
            global_lock=bool(provider.opts.get(f"{provider.role}_global_lock", True)),
            git_dir=getattr(provider, "gitdir", None),
        )

    def _release(self) -> Cleared:
        hold = self._holds.pop(self._key)
        try:
            return self._remove_file() if hold.is_held() else ([], [])
        finally:
            hold.release()

    def _remove_file(self) -> Cleared:
        """Stock's own step, for the sake of its output. It takes no semaphore."""
        cleared: Cleared = self._provider._clear_lock(self._type)
        return cleared

    def _report_busy(self, holder: GitLockHolder) -> None:
        # An update is skipped. For the other locks Salt keeps asking, many times a second.
        reported = vars(self._provider).setdefault("_hotpath_reported", {})
        is_news = self._type == "update" or reported.get(self._type) != holder.pid
        reported[self._type] = holder.pid
        log.log(logging.WARNING if is_news else logging.DEBUG, "The %s is taken: %s", self, holder)

    def _recover(self, hold: GitLockHold) -> None:
        if hold.predecessor:
            log.warning("Recovered the %s: %s", self, hold.predecessor)
            lock = {"role": self._provider.role, "remote": self._remote, "type": self._type}
            dead = {"pid": hold.predecessor.pid, "age": hold.predecessor.age}
            data = {**lock, "path": self.shown_path, **dead}
            alerts.fire(self._provider.opts, "git/lock/recovered", self.path, data)
        if hold.removed:
            names = [self._redact_path(path) for path in hold.removed]
            log.warning("Removed what an interrupted git left under the %s: %s", self, names)
        for path, pid in hold.kept:
            name = self._redact_path(path)
            log.warning("Kept %s under the %s: git process %d may own it", name, self, pid)
        if self._type == "checkout" and (hold.predecessor or hold.removed or hold.resumed):
            try:
                working_tree.restore(self._provider)
            except Exception as error:
                cause = self._redact(error)
                log.error("Cannot restore the working tree under the %s: %s", self, cause)
