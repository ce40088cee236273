"""Tracks the health of the remotes that a stock provider serves while ``git_locks`` is on.

Salt keeps no history of its fetches, so a hook records each outcome in a health file per remote.
"""

from __future__ import annotations

import contextlib
import contextvars
import logging
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

from saltext.hotpath import _git, config
from saltext.hotpath._core import alerts, log_once, parts, redact, store
from saltext.hotpath._git import selection
from saltext.hotpath._git.configured import remotes as configured_remotes
from saltext.hotpath._git.health import RemoteHealth

_MAX_ERROR_LENGTH = 500
#: The keys of a health file, before the first fetch.
_NEVER_FETCHED = dict.fromkeys(
    (
        *("provider", "ref", "commit", "folder", "duration_seconds"),
        *("last_success", "last_error", "last_error_time", "failing_since"),
    )
)

#: The errors that Salt has logged during this thread's current fetch.
_logged_errors: contextvars.ContextVar[list[str]] = contextvars.ContextVar("logged")


class Configured(TypedDict):
    """What is needed to find a remote's health file. ``daemon.json`` stores it: no secrets."""

    role: str
    url: str
    name: str | None
    #: The name of the remote's health file.
    key: str


def configured(opts: config.Opts) -> list[Configured]:
    """List the remotes whose fetches are recorded, in a form that a daemon can store."""
    if not parts.is_on("git_locks", opts):
        return []
    return [
        _identify(role, written, options.get("name"))
        for role in _git.ROLES
        if not selection.serves(role, opts)
        for written, options in configured_remotes(role, opts)
    ]


def describe(opts: config.Opts, remotes: Iterable[Configured]) -> Iterator[RemoteHealth]:
    """Read the health file of each remote."""
    for remote in remotes:
        stored = None
        with contextlib.suppress(OSError):
            stored = store.read(_health_path(opts, remote))
        # Every config has Salt's default winrepo remotes, whether or not anyone uses them.
        if stored or remote["role"] != "winrepo":
            fields = {**_NEVER_FETCHED, **(stored or {})}
            yield RemoteHealth(
                role=remote["role"],
                url=remote["url"],
                name=remote["name"],
                ref=fields["ref"],
                commit=fields["commit"],
                last_success=fields["last_success"],
                last_error=fields["last_error"],
                last_error_time=fields["last_error_time"],
                failing_since=fields["failing_since"],
                duration=fields["duration_seconds"],
                cache_bytes=_folder_size(stored["folder"]) if stored else 0,
                folder=fields["folder"],
                provider=fields["provider"],
            )


def record_fetch(provider: Any, fetch: Callable[[], object]) -> object:
    """Run a provider's `fetch`, and record its outcome."""
    if store.is_guest(provider.opts):
        return fetch()
    # The pygit2 and gitcli providers return only False on failure, and log the cause.
    logging.getLogger("salt.utils.gitfs").addFilter(_capture_error)
    errors: list[str] = []
    token, started = _logged_errors.set(errors), time.monotonic()
    try:
        outcome = fetch()
    except Exception as error:
        _update_health(provider, time.monotonic() - started, str(error) or repr(error))
        raise
    finally:
        _logged_errors.reset(token)
    cause = errors[-1] if errors else "The fetch failed"
    _update_health(provider, time.monotonic() - started, cause if outcome is False else None)
    return outcome


def _capture_error(record: logging.LogRecord) -> bool:
    """A log filter that lets every message pass, and copies the errors of the current fetch."""
    if record.levelno >= logging.ERROR:
        with contextlib.suppress(Exception):
            _logged_errors.get().append(record.getMessage())
    return True


def _update_health(provider: Any, duration: float, error: str | None) -> None:
    """Update the health file, and alert on a change. Never raises: the fetch matters more."""
    try:
        remote = _identify(provider.role, provider.id, getattr(provider, "name", None))
        path, now = _health_path(provider.opts, remote), time.time()
        fields = {**_NEVER_FETCHED, **(store.read(path) or {})}
        failing_since = fields["failing_since"]
        fields.update(_describe_clone(provider), duration_seconds=duration)
        if error is None:
            fields.update(last_success=now, failing_since=None)
            if fields["last_error"]:  # An earlier release may have left a secret in it.
                fields["last_error"] = _summarize_error(fields["last_error"], provider)
        else:
            error = _summarize_error(error, provider)
            fields.update(last_error=error, last_error_time=now, failing_since=failing_since or now)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store.write(path, fields)

        about = {"role": provider.role, "remote": redact.remote(provider.id)}
        if error is not None and not failing_since:
            alerts.fire(provider.opts, "git/remote/failing", str(path), {**about, "error": error})
        elif error is None and failing_since:
            recovery = {**about, "failed_for": now - failing_since}
            alerts.fire(provider.opts, "git/remote/recovered", str(path), recovery)
    except Exception as failure:
        cause = getattr(failure, "strerror", None) or type(failure).__name__
        log_once.warning(f"hotpath.status is incomplete, as a fetch cannot be recorded: {cause}")


def _summarize_error(error: str, provider: Any) -> str:
    """Return one short line, without Salt's preamble and without secrets."""
    cause = error.rpartition(f"remote '{provider.id}': ")[2]
    return " ".join(redact.provider_text(cause, provider).split())[:_MAX_ERROR_LENGTH]


def _describe_clone(provider: Any) -> dict[str, Any]:
    """Describe the provider's clone as it is now."""
    ref = getattr(provider, "branch", "__env__") if provider.role != "gitfs" else "__env__"
    if ref == "__env__":
        ref = getattr(provider, "all_saltenvs", None) or provider.base
    names = []
    for candidate in map(str, filter(None, (ref, getattr(provider, "fallback", None)))):
        names += [f"refs/remotes/origin/{candidate}", f"refs/tags/{candidate}"]
        names += [candidate] if re.fullmatch("[0-9a-f]{4,64}", candidate) else []
    return {
        "provider": provider.provider,
        "ref": str(ref),
        "commit": next(filter(None, (_resolve_commit(provider, name) for name in names)), None),
        "folder": provider.get_cache_hash(),
    }


def _resolve_commit(provider: Any, name: str) -> str | None:
    """Return the commit that the ref `name` points to, in whichever way the provider has."""
    revision = f"{name}^{{commit}}"
    # Each library raises its own exception types for an unknown ref.
    with contextlib.suppress(Exception):
        if provider.provider == "pygit2":
            return str(provider.repo.revparse_single(revision).id)
        if provider.provider == "gitpython":
            return str(provider.repo.git.rev_parse("--verify", revision))
        return str(provider._run_git(["rev-parse", "--verify", revision]).stdout.decode().strip())
    return None


def _identify(role: str, written: str, name: object) -> Configured:
    shown = redact.remote(written)
    url = shown if role == "gitfs" else shown.split(None, 1)[-1]
    text = None if name is None else str(name)
    # Salt makes up a name for a winrepo remote that has none.
    key = store.digest((role, written, None if role == "winrepo" else text))
    return Configured(role=role, url=url, name=text, key=key)


def _health_path(opts: config.Opts, remote: Configured) -> Path:
    return Path(opts["cachedir"], "hotpath", "stock-remotes", f"{remote['key']}.json")


def _folder_size(folder: str) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
