"""`RemoteHealth`, the record of how a remote is doing, and how to read it from our caches.

Nothing here fetches, waits for a lock or writes. The native module is loaded only if our provider
serves a role. `_monitoring.stock_remotes` fills the same record for Salt's providers.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from saltext.hotpath import _git, config
from saltext.hotpath._git import selection
from saltext.hotpath._git.configured import entries as configured_entries

if TYPE_CHECKING:
    from saltext.hotpath._git.remote import Remote


class Configured(TypedDict):
    """What is needed to find and read a remote's cache. ``daemon.json`` stores it: no secrets."""

    role: str
    url: str
    name: str | None
    identity: str
    #: The base or the configured branch, and then any fallback.
    refs: list[str]
    ref_types: list[str]
    #: Release 0.1.0, which had only ``builtin``, did not store these two.
    transport: str
    #: The folder in stock's cache whose locks stop this remote's updates, if there is one.
    stock_locks: str | None
    #: The items of its `Signers`, if it has any. Release 0.1.0 did not store this.
    signers: Sequence[Any] | None


class RemoteHealth(NamedTuple):
    """The state of a remote under any provider. Times are Unix times, or None for never."""

    role: str
    #: With any login redacted.
    url: str
    name: str | None
    #: The base or the configured branch. `commit` is the commit that is served for that ref.
    ref: str | None
    commit: str | None
    last_success: float | None
    #: Kept after the remote has recovered.
    last_error: str | None
    last_error_time: float | None
    failing_since: float | None
    #: The seconds that the last update took.
    duration: float | None
    cache_bytes: int
    #: The cache's folder, which holds ``update.lk`` during an update. Remotes may share one.
    folder: str | None
    #: Under a stock provider, this, `ref` and `folder` are None until the first fetch.
    provider: str | None
    #: ``builtin`` or ``git``. None under a stock provider.
    transport: str | None = None
    stock_locks: str | None = None
    #: None without signers. Else ``verified``, ``refused`` and ``refused_total``.
    signatures: dict[str, Any] | None = None


def remotes(opts: config.Opts) -> list[RemoteHealth]:
    """Describe each remote of each role that this provider serves, in the config's order."""
    return describe(opts, configured(opts))


def configured(opts: config.Opts) -> list[Configured]:
    """List the remotes that our provider serves, in a form that a daemon can store.

    The status uses the stored list, since the config may be edited while the daemon runs.
    """
    if not any(selection.serves(role, opts) for role in _git.ROLES):
        return []
    return [
        Configured(
            role=remote.role,
            url=remote.native.redact(remote.url),
            name=remote.name,
            identity=remote.identity(),
            refs=[remote.main_ref, *filter(None, [remote.fallback])],
            ref_types=remote.ref_types,
            transport=remote.connection.transport,
            stock_locks=_stock_locks(remote),
            signers=remote.connection.signers,
        )
        for remote in _served(opts)
    ]


def describe(opts: config.Opts, entries: Iterable[Configured]) -> list[RemoteHealth]:
    """Read the health of each remote from its cache. Of `opts`, only ``cachedir`` is used."""
    described = (_describe(opts, entry) for entry in entries)
    # Every config has Salt's default winrepo remotes, whether or not anyone uses them.
    return [
        remote
        for remote in described
        if remote.role != "winrepo" or os.path.isdir(remote.folder or "")
    ]


def _served(opts: config.Opts) -> Iterator[Remote]:
    """Yield each remote that our provider serves. An invalid entry is logged and skipped."""
    from salt.exceptions import FileserverConfigError

    from saltext.hotpath._git import fileserver, options, pillar, winrepo

    for role in (fileserver.GitFS, pillar.GitPillar, winrepo.WinRepo):
        if selection.serves(role.role, opts):
            for entry in configured_entries(role.role, opts):
                with contextlib.suppress(FileserverConfigError):
                    yield role.remote_class(opts, options.Options(role.role, opts, entry))


def _stock_locks(remote: Remote) -> str | None:
    from saltext.hotpath._git import transports

    # A winrepo folder is named after the end of the URL, which may hold a secret.
    if remote.role == "winrepo" or not transports.stock_would_run_git(remote.role, remote.opts):
        return None
    return os.path.join(remote.opts["cachedir"], remote.role, "work", remote.stock_name())


def _describe(opts: config.Opts, entry: Configured) -> RemoteHealth:
    from saltext.hotpath._git import refusals
    from saltext.hotpath._git.remote import cache_folder
    from saltext.hotpath._git.signers import Signers
    from saltext.hotpath._native import git_cache_status

    location = (cache_folder(opts), entry["role"], entry["identity"])
    signers = Signers(*items) if (items := entry.get("signers")) else None
    cache = git_cache_status(*location, entry["refs"], entry["ref_types"], signers)
    health, refused = cache.health, refusals.parse(cache.refused)
    last_error, last_error_time = health.last_error, health.last_error_time
    if refused and not health.failing_since:
        last_error, last_error_time = refusals.summary(refused), health.last_success
    signatures = {"verified": cache.refused is not None, **refusals.describe(refused)}
    return RemoteHealth(
        role=entry["role"],
        url=entry["url"],
        name=entry["name"],
        ref=entry["refs"][0],
        commit=cache.commit,
        last_success=health.last_success,
        last_error=last_error,
        last_error_time=last_error_time,
        failing_since=health.failing_since,
        duration=health.duration,
        cache_bytes=cache.cache_bytes,
        folder=cache.folder,
        provider=_git.NAME,
        transport=entry.get("transport", "builtin"),
        stock_locks=entry.get("stock_locks"),
        signatures=signatures if signers else None,
    )
