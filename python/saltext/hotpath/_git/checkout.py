"""A remote of which one ref is wanted as a folder, as pillar and winrepo want."""

from __future__ import annotations

import abc
import functools
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from saltext.hotpath._git.remote import Remote, fetch_history, update
from saltext.hotpath._native import GitError

log = logging.getLogger(__name__)

#: How many times longer the pause between two looks for a ref gets, and its limit in seconds.
_BACK_OFF, _LONGEST_PAUSE = 20, 300
#: For how many seconds, at most, a remote that did not answer is not asked.
_SILENCE_PAUSE = 60


class UnavailableError(Exception):
    """There is no commit to serve, and the remote cannot be asked."""


class Resolved(NamedTuple):
    #: The ref that was asked for, or the fallback.
    ref: str
    commit: str


@dataclass
class _Search:
    """One process's looks for a ref that its cache lacks. The dearer they are, the rarer."""

    pause: float = 0
    next_look: float = 0
    #: The Unix time since which the remote has not said whether it has the ref.
    doubted_since: float | None = None

    def is_due(self) -> bool:
        return time.monotonic() >= self.next_look

    def put_off(self, seconds: float) -> None:
        self.next_look = time.monotonic() + min(seconds, _LONGEST_PAUSE)


@functools.lru_cache(1024)
def _search(_cache: str, _ref: str | None) -> _Search:
    return _Search()


class CheckoutRemote(Remote, abc.ABC):
    @abc.abstractmethod
    def checkout(self, fetch_on_fail: bool = True) -> str | None:
        """Return a folder with the files of this remote's ref, if it has that ref."""

    def get_checkout_target(self) -> str:
        return self.branch

    def resolve(self, ref: str, *, configured: bool, fetch: bool) -> Resolved | None:
        """Return the commit of `ref` or of the fallback, or nothing if the remote has neither."""
        commit, stand_in = self._find(ref, configured), self._find(self.fallback, True)
        is_sure = True
        if not commit and fetch:
            is_sure = self._look_for(ref, "preferred" if stand_in else "lacking")
            commit, stand_in = self._find(ref, configured), self._find(self.fallback, True)
        # The fallback stands in for what does not exist, not for what has yet to come.
        if not commit and self._may_hide(ref, configured):
            stand_in, is_sure = None, False
        if commit or stand_in:
            return commit or stand_in
        health = self.native.health()
        failure = health.last_error if health.failing_since else None
        if failure or not is_sure or self.native.revision() is None:
            raise UnavailableError(failure or f"no fetch has brought {ref!r} yet")
        log.error(
            "Failed to checkout %r from %s remote '%s': remote ref does not exist",
            *(ref, self.role, self.id),
        )
        return None

    def _look_for(self, ref: str, occasion: str) -> bool:
        """Fetch a ref that may be new. Return whether the cache now tells the truth about it."""
        if self.native.revision() is None:
            return False not in update(self.opts, [self], "missing").values()
        search = _search(self.native.folder, ref)
        if search.is_due():
            asked, start = time.time(), time.monotonic()
            if self._ask(f"{occasion} {ref.encode(errors='replace').decode()}"):
                # The second look is free: people ask, notice that they have not pushed, and ask.
                search.put_off(search.pause)
                search.pause = (search.pause or time.monotonic() - start) * _BACK_OFF
                search.doubted_since = None
            else:
                search.doubted_since = search.doubted_since or asked
        doubt = search.doubted_since
        return doubt is None or doubt < (self.native.health().last_success or 0)

    def _ask(self, occasion: str) -> bool:
        """Return whether the remote answered. If not, it is left alone, whatever the ref."""
        any_search, start = _search(self.native.folder, None), time.monotonic()
        if not any_search.is_due():
            return False
        if False not in update(self.opts, [self], occasion).values():
            return True
        any_search.put_off(min((time.monotonic() - start) * _BACK_OFF, _SILENCE_PAUSE))
        return False

    def _find(self, ref: str | None, configured: bool) -> Resolved | None:
        if ref is None:
            return None
        if self._may_hide(ref, configured):
            fetch_history(self.opts, [self], ref)
        try:
            commit = self.native.commit(ref, self._kinds(ref, configured), configured)
        except UnicodeError:
            return None
        return Resolved(ref, commit) if commit else None

    def _may_hide(self, ref: str, configured: bool) -> bool:
        return ref.isascii() and self.native.may_hide(ref, self._kinds(ref, configured))

    def _kinds(self, ref: str, configured: bool) -> list[str]:
        if configured:
            # Stock checks out the branch or tag that the config names, whatever ref_types says.
            return list(dict.fromkeys([*self.ref_types, "branch", "tag"]))
        # By trying short ids, a minion could read every old version of the pillar.
        return [it for it in self.ref_types if it != "sha" or len(ref) == 40]

    def mend(self, error: GitError) -> None:
        """Fetch again after a read has failed, since that replaces a damaged cache."""
        log.warning("Cannot read %s remote '%s': %s", self.role, self.id, str(error))
        update(self.opts, [self], "missing")
