"""Which git roles a config uses, and whether Salt has a provider of its own for them."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from saltext.hotpath import _git, config

_WINREPO_KEYS = ("winrepo_remotes", "winrepo_remotes_ng")


def in_use(opts: config.Opts) -> list[str]:
    """Return the roles that have remotes. A minion uses them only with ``file_client: local``."""
    if opts.get("__role") != "master" and opts.get("file_client") != "local":
        return []
    return [
        role
        for role in _git.ROLES
        if any(remotes(role, opts)) and (role != "winrepo" or _has_chosen_winrepo(opts))
    ]


def entries(role: str, opts: config.Opts) -> list[Any]:
    """Return the items of the role's lists of remotes, as they are written."""
    if role == "gitfs":
        is_used = any(it in (opts.get("fileserver_backend") or ()) for it in ("git", "gitfs"))
        blocks = [opts.get("gitfs_remotes")] if is_used else []
    elif role == "git_pillar":
        blocks = [it.get("git") for it in _mappings(opts.get("ext_pillar"))]
    else:
        blocks = [opts.get(key) for key in _WINREPO_KEYS]
    return [entry for block in blocks for entry in _items(block)]


def remotes(role: str, opts: config.Opts) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each remote as it is written, and its own options. Salt reports what is malformed."""
    for entry in entries(role, opts):
        if isinstance(entry, str):
            yield entry, {}
        elif isinstance(entry, Mapping):
            for written, options in entry.items():
                yield str(written), {key: it[key] for it in _mappings(options) for key in it}


def without_stock_provider(gitfs: ModuleType, opts: config.Opts) -> list[str]:
    """Return the roles in use that Salt's module `gitfs` could not serve in our place."""
    has_git = shutil.which("git") is not None
    usable = {
        "pygit2": gitfs.PYGIT2_VERSION,
        "gitpython": gitfs.GITPYTHON_VERSION and has_git,
        "gitcli": "gitcli" in gitfs.GIT_PROVIDERS and has_git,
    }
    provider = next((name for name, is_usable in usable.items() if is_usable), None)

    def needs_credentials(role: str) -> bool:
        own = {key for _, options in remotes(role, opts) for key in options}
        return any(key in own or opts.get(f"{role}_{key}") for key in gitfs.AUTH_PARAMS)

    return [
        role
        for role in in_use(opts)
        if _git.is_named(role, opts) or not opts.get(f"{role}_provider")
        if provider is None or (provider not in gitfs.AUTH_PROVIDERS and needs_credentials(role))
    ]


def _has_chosen_winrepo(opts: config.Opts) -> bool:
    """Every config has Salt's default winrepo remotes, whether or not anyone uses them."""
    import salt.config

    defaults = salt.config.DEFAULT_MASTER_OPTS
    written = (key for key in _WINREPO_KEYS if _items(opts.get(key)) != list(defaults[key]))
    return bool(opts.get("winrepo_provider")) or any(opts.get(key) for key in written)


def _items(listed: object) -> list[Any]:
    return list(listed) if isinstance(listed, (list, tuple)) else []


def _mappings(listed: object) -> list[Mapping[str, Any]]:
    return [it for it in _items(listed) if isinstance(it, Mapping)]
