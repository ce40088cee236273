"""Finds the reasons to leave a role to stock, though the config gives it to our provider.

One is a ``git`` command that is too old. The others are config that works under GitPython or
gitcli, and that would stop working if we took the role over unasked.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import NoReturn

import salt.utils.gitfs

from saltext.hotpath import config
from saltext.hotpath._core import log_once, redact
from saltext.hotpath._git import configured, transports
from saltext.hotpath._git.options import Options, global_keys

_MAX_REMEMBERED = 16
#: By the options on which each depends. Every pillar compile asks several times.
_reasons: dict[str, str | None] = {}


def reason(role: str, opts: config.Opts) -> str | None:
    """Return why stock must serve `role`, and log that once. Return None if we can serve it."""
    replaces_git = transports.stock_would_run_git(role, opts)
    if not (replaces_git or opts.get(config.GIT_TRANSPORT.key) or opts.get(config.GIT_REMOTES.key)):
        return None
    # A minion's on-demand pillar must not decide which provider serves.
    opts = configured.without_on_demand(opts)
    keys = (*global_keys(role), f"{role}_provider", "cachedir", "ext_pillar", "master_tops")
    inputs = repr(
        (role, transports.stock_provider(), os.environ.get("PATH"), configured.entries(role, opts))
    ) + repr([opts.get(key) for key in keys])
    if inputs in _reasons:
        return _reasons.get(inputs)
    remotes = list(_remotes(role, opts))
    found = _unusable_git(role, opts, remotes)
    if replaces_git and not _has_opted_in(opts, remotes):
        found = found or next(_incompatibilities(role, opts, remotes), None)
    if found and role in configured.in_use(opts):
        log_once.warning(f"The hotpath part git_provider leaves {role} to stock Salt: {found}")
    if len(_reasons) >= _MAX_REMEMBERED:
        _reasons.clear()
    _reasons[inputs] = found
    return found


class _RefusedError(Exception):
    pass


class _QuietOptions(Options):
    """Options that log no refusal, since stock may yet accept them."""

    def refuse(self, reason: str) -> NoReturn:
        raise _RefusedError(redact.text(reason, [self.written]))


def _remotes(role: str, opts: config.Opts) -> Iterator[Options]:
    """Yield the well-formed remotes. Stock refuses the others as we do."""
    for entry in configured.entries(role, opts):
        with contextlib.suppress(_RefusedError):
            yield _QuietOptions(role, opts, entry)


def _unusable_git(role: str, opts: config.Opts, remotes: list[Options]) -> str | None:
    default = config.GIT_TRANSPORT.read(opts)
    chosen = {remote.own_settings().get("transport") or default for remote in remotes} or {default}
    needs_git = "git" in chosen or ("auto" in chosen and transports.stock_would_run_git(role, opts))
    if needs_git and configured.can_serve(transports.stock_provider(), role, opts):
        return transports.git_problem()
    return None


def _has_opted_in(opts: config.Opts, remotes: list[Options]) -> bool:
    """Return whether the config asks for something that only our provider does."""
    return config.GIT_TRANSPORT.read(opts) != "auto" or any(
        remote.own_settings() or remote.signers() for remote in remotes
    )


def _incompatibilities(role: str, opts: config.Opts, remotes: list[Options]) -> Iterator[str]:
    own_options = {key for _, options in configured.remotes(role, opts) for key in options}
    has_credentials = not own_options.isdisjoint(salt.utils.gitfs.AUTH_PARAMS)
    if has_credentials and transports.stock_provider() not in salt.utils.gitfs.AUTH_PROVIDERS:
        return  # Stock refuses this config, so no site relies on it.
    cache = os.path.join(opts["cachedir"], role, "")
    for key in ("ext_pillar", "master_tops"):
        if role == "git_pillar" and cache in str(opts.get(key)):
            yield f"{key} reads files under {cache}, which only stock's providers keep up to date"
    for entry in configured.entries(role, opts):
        if isinstance(entry, Mapping) and len(entry) > 1 and next(iter(entry.values())):
            shown = redact.remote(str(next(iter(entry))))
            yield f"the remote '{shown}' has a key beside its URL, which stock ignores"
    for remote in remotes:
        if difference := _difference(remote):
            yield f"in the remote '{remote.id}', {difference}"


def _difference(remote: Options) -> str | None:
    """Return what we would refuse in the options of `remote`, or would read to its harm."""
    try:
        connection = remote.connection()
        if remote.role == "gitfs":
            remote.flag("disable_saltenv_mapping")
            remote.update_interval()
        refs = remote.configured_refs()
    except _RefusedError as refusal:
        return str(refusal)
    if connection.ssl_verify and not remote.text("ssl_verify"):
        return "ssl_verify is empty, which stock takes for false"
    if remote.url.startswith("ext::"):
        return "the URL runs a command, which our transports do not allow"
    if re.match(r"https?://[^?]*\?", remote.url, re.IGNORECASE):
        return "the URL has a query, which the transport git does not allow"
    for ref in refs:
        if re.search(r"[~^]|@\{", ref):
            return f"{ref!r} is an expression, and not a branch, a tag or a commit id"
    return None
