"""How the remotes are doing that stay with one of Salt's providers, under our locks.

Salt keeps no account of its fetches, so each leaves one here, in a file for its remote.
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

from saltext.hotpath import _git, _git_roles, config
from saltext.hotpath._core import alerts, log_once, parts, redact, store

_LONGEST_ERROR = 500
_NOT_YET = dict.fromkeys(
    (
        *("provider", "ref", "commit", "folder", "duration_seconds"),
        *("last_success", "last_error", "last_error_time", "failing_since"),
    )
)

#: The errors that Salt has logged in the fetch that this thread is in.
_logged: contextvars.ContextVar[list[str]] = contextvars.ContextVar("logged")


class Configured(TypedDict):
    """A remote in the config. It is plain data, with no secrets."""

    role: str
    url: str
    name: str | None
    #: The name of its record.
    key: str


def configured(opts: config.Opts) -> list[Configured]:
    """List the remotes whose fetches are recorded. A daemon keeps this: its config may change."""
    if not parts.is_on("git_locks", opts):
        return []
    return [
        _identify(role, written, options.get("name"))
        for role in _git.ROLES
        if not _git.serves(role, opts)
        for written, options in _git_roles.remotes(role, opts)
    ]


def describe(opts: config.Opts, remotes: Iterable[Configured]) -> Iterator[dict[str, Any]]:
    for remote in remotes:
        record = None
        with contextlib.suppress(OSError):
            record = store.read(_path(opts, remote))
        # Every config has Salt's default winrepo remotes, whether or not anyone uses them.
        if record or remote["role"] != "winrepo":
            known = {**remote, **_NOT_YET, **(record or {})}
            del known["key"]
            yield {**known, "cache_bytes": _size(record["folder"]) if record else 0}


def watch(provider: Any, fetch: Callable[[], object]) -> object:
    """Run a provider's `fetch`, and record how it went."""
    if store.is_guest(provider.opts):
        return fetch()
    # pygit2 and gitcli tell the cause of a failure only to the log.
    logging.getLogger("salt.utils.gitfs").addFilter(_overhear)
    errors: list[str] = []
    token, started = _logged.set(errors), time.monotonic()
    try:
        outcome = fetch()
    except Exception as error:
        _record(provider, time.monotonic() - started, str(error) or repr(error))
        raise
    finally:
        _logged.reset(token)
    cause = errors[-1] if errors else "The fetch failed"
    _record(provider, time.monotonic() - started, cause if outcome is False else None)
    return outcome


def _overhear(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.ERROR:
        with contextlib.suppress(Exception):
            _logged.get().append(record.getMessage())
    return True


def _record(provider: Any, duration: float, error: str | None) -> None:
    """This never raises: an update matters more than its record."""
    try:
        remote = _identify(provider.role, provider.id, getattr(provider, "name", None))
        path, now = _path(provider.opts, remote), time.time()
        record = {**_NOT_YET, **(store.read(path) or {})}
        failing_since = record["failing_since"]
        record.update(_clone(provider), duration_seconds=duration)
        if error is None:
            record.update(last_success=now, failing_since=None)
            if record["last_error"]:  # An earlier release may have left a secret in it.
                record["last_error"] = _presentable(record["last_error"], provider)
        else:
            error = _presentable(error, provider)
            record.update(last_error=error, last_error_time=now, failing_since=failing_since or now)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        store.write(path, record)

        about = {"role": provider.role, "remote": redact.remote(provider.id)}
        if error is not None and not failing_since:
            alerts.fire(provider.opts, "git/remote/failing", str(path), {**about, "error": error})
        elif error is None and failing_since:
            recovery = {**about, "failed_for": now - failing_since}
            alerts.fire(provider.opts, "git/remote/recovered", str(path), recovery)
    except Exception as fault:
        cause = getattr(fault, "strerror", None) or type(fault).__name__
        log_once.warning(f"hotpath.status is incomplete, as a fetch cannot be recorded: {cause}")


def _presentable(error: str, provider: Any) -> str:
    """Return one short line, without Salt's preamble and without secrets."""
    cause = error.rpartition(f"remote '{provider.id}': ")[2]
    return " ".join(redact.provider_text(cause, provider).split())[:_LONGEST_ERROR]


def _clone(provider: Any) -> dict[str, Any]:
    """Describe the provider's clone as it is now."""
    ref = getattr(provider, "branch", "__env__") if provider.role != "gitfs" else "__env__"
    if ref == "__env__":
        ref = getattr(provider, "all_saltenvs", None) or provider.base
    names = []
    for it in map(str, filter(None, (ref, getattr(provider, "fallback", None)))):
        names += [f"refs/remotes/origin/{it}", f"refs/tags/{it}"]
        names += [it] if re.fullmatch("[0-9a-f]{4,64}", it) else []
    return {
        "provider": provider.provider,
        "ref": str(ref),
        "commit": next(filter(None, (_commit(provider, name) for name in names)), None),
        "folder": provider.get_cache_hash(),
    }


def _commit(provider: Any, name: str) -> str | None:
    revision = f"{name}^{{commit}}"
    # Each library has errors of its own for a name that it does not know.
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


def _path(opts: config.Opts, remote: Configured) -> Path:
    return Path(opts["cachedir"], "hotpath", "stock-remotes", f"{remote['key']}.json")


def _size(folder: str) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(OSError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total
