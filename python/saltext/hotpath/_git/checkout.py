"""The base class of pillar's and winrepo's remotes, which check out one ref as a folder."""

from __future__ import annotations

import abc
import logging
from typing import NamedTuple

from saltext.hotpath._git import changes, may_be_commit_id, refusals
from saltext.hotpath._git.remote import Remote, fetch_history, update
from saltext.hotpath._native import FetchReason, GitError

log = logging.getLogger(__name__)


class UnavailableError(Exception):
    """The cache has no commit for a ref, and the remote could not say whether the ref exists."""


class Resolved(NamedTuple):
    #: The ref that was asked for, or the fallback.
    ref: str
    commit: str


class CheckoutRemote(Remote, abc.ABC):
    @abc.abstractmethod
    def checkout(self, fetch_on_fail: bool = True) -> str | None:
        """Return a folder with the files of this remote's ref, or None if there is no such ref."""

    def get_checkout_target(self) -> str:
        return self.branch

    def resolve(self, ref: str, *, configured: bool, fetch: bool) -> Resolved | None:
        """Return the commit of `ref` or of the fallback, or None if the remote has neither.

        `configured` says that `ref` comes from the config, and not from a minion. With `fetch`, a
        ref that the cache lacks is looked up on the remote.
        """
        commit, fallback = self._find(ref, configured), self._find(self.fallback, True)
        is_conclusive = True
        if not commit and fetch:
            is_conclusive = self._fetch_missing(ref, has_fallback=fallback is not None)
            commit, fallback = self._find(ref, configured), self._find(self.fallback, True)
        # The fallback replaces a ref that does not exist, but not a commit that is yet to come.
        if not commit and self._may_be_beyond_depth(ref, configured):
            fallback, is_conclusive = None, False
        if commit or fallback:
            return commit or fallback
        if refusal := self._refusal(ref):
            raise UnavailableError(refusal)
        health = self.native.health()
        failure = health.last_error if health.failing_since else None
        if failure or not is_conclusive or self.native.revision() is None:
            raise UnavailableError(failure or f"no fetch has brought {ref!r} yet")
        log.error(
            "Failed to checkout %r from %s remote '%s': remote ref does not exist",
            *(ref, self.role, self.id),
        )
        return None

    def resolve_or_withdraw(self, checkout: str, *, fetch: bool) -> Resolved | None:
        """Resolve the configured ref. With signers and no commit, empty the folder `checkout`."""
        found = None
        try:
            found = self.resolve(self.branch, configured=True, fetch=fetch)
        finally:
            if found is None and self.connection.signers:
                self.native.withdraw(checkout)
                changes.release(self.opts, self.native.folder)
        return found

    def _refusal(self, ref: str) -> str | None:
        """Return why the signers keep `ref` or the fallback from being served, if they do."""
        if not self.connection.signers or self.native.revision() is None:
            return None
        self.log_warnings()
        refused = refusals.parse(self.native.refused_refs())
        for name in filter(None, (ref, self.fallback)):
            branch = name.removeprefix("refs/remotes/").removeprefix("origin/")
            meanings = (name, f"refs/heads/{name}", f"refs/heads/{branch}", f"refs/tags/{name}")
            if found := [one for one in refused if one.ref in meanings]:
                return refusals.summary(found)
        if ref == "HEAD" and refused:
            return refusals.summary(refused)
        if may_be_commit_id(ref) and len(ref) > 6:
            return f"it has no commit {ref} that one of its signers has signed"
        return None

    def _fetch_missing(self, ref: str, *, has_fallback: bool) -> bool:
        """Fetch a ref that may be new, as far as the policy in ``src/git/fetch/policy.rs`` allows.

        Return whether the cache can now be believed about that ref.
        """
        if self.native.revision() is None:
            return self._update(FetchReason.EMPTY_CACHE)
        name = ref.encode(errors="replace").decode()
        if lookup := self.native.begin_lookup(name):
            lookup.finish(answered=self._update(FetchReason.missing_ref(name, has_fallback)))
        return self.native.is_lookup_conclusive(name)

    def _update(self, reason: FetchReason) -> bool:
        """Return whether the update succeeded."""
        return False not in update(self.opts, [self], reason).values()

    def _find(self, ref: str | None, configured: bool) -> Resolved | None:
        if ref is None:
            return None
        if self._may_be_beyond_depth(ref, configured):
            fetch_history(self.opts, [self], ref)
        try:
            commit = self.native.commit(ref, self._ref_types_for(ref, configured), configured)
        except UnicodeError:
            return None
        return Resolved(ref, commit) if commit else None

    def _may_be_beyond_depth(self, ref: str, configured: bool) -> bool:
        return ref.isascii() and self.native.may_be_beyond_depth(
            ref, self._ref_types_for(ref, configured)
        )

    def _ref_types_for(self, ref: str, configured: bool) -> list[str]:
        if configured:
            # Stock checks out the branch or tag that the config names, whatever ref_types says.
            return list(dict.fromkeys([*self.ref_types, "branch", "tag"]))
        # If short ids were allowed, a minion could guess them and read every old version of the
        # pillar.
        return [kind for kind in self.ref_types if kind != "sha" or len(ref) == 40]

    def repair_cache(self, error: GitError) -> None:
        """Update after a read has failed, because an update replaces a damaged cache."""
        log.warning("Cannot read %s remote '%s': %s", self.role, self.id, str(error))
        self._update(FetchReason.EMPTY_CACHE)
