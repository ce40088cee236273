"""Lists the git remotes in a config. Monitoring and the review both go by this listing.

It reads the options as they are written, so it works under any provider and without the native
module.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from saltext.hotpath import _git, config

_WINREPO_KEYS = ("winrepo_remotes", "winrepo_remotes_ng")


def in_use(opts: config.Opts) -> list[str]:
    """Return the roles that have remotes. A minion has some only with ``file_client: local``."""
    if opts.get("__role") != "master" and opts.get("file_client") != "local":
        return []
    return [
        role
        for role in _git.ROLES
        if any(remotes(role, opts)) and (role != "winrepo" or _has_chosen_winrepo(opts))
    ]


def entries(role: str, opts: config.Opts) -> list[Any]:
    """Return the items of the role's lists of remotes, as they are written."""
    if role == "git_pillar":
        sources = _mappings(opts.get("ext_pillar"))
        return [entry for source in sources for entry in _items(source.get("git"))]
    backends = opts.get("fileserver_backend") or ()
    if role == "gitfs" and "git" not in backends and "gitfs" not in backends:
        return []
    blocks = (opts.get(key) for key in (_WINREPO_KEYS if role == "winrepo" else ["gitfs_remotes"]))
    # Salt iterates over the value, so a mapping in place of the list stands for its keys.
    return [
        entry for block in blocks if isinstance(block, (list, tuple, Mapping)) for entry in block
    ]


def remotes(role: str, opts: config.Opts) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each remote's URL as written, and its own options. Malformed entries are skipped."""
    for entry in entries(role, opts):
        if isinstance(entry, str):
            yield entry, {}
        elif isinstance(entry, Mapping):
            for written, options in entry.items():
                yield str(written), {key: item[key] for item in _mappings(options) for key in item}


def without_stock_provider(gitfs: ModuleType, opts: config.Opts) -> list[str]:
    """Return the roles in use that no stock provider could serve if ours stood down.

    `gitfs` is the module ``salt.utils.gitfs``.
    """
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
    """Return whether the operator set up winrepo. Every config has Salt's default remotes."""
    import salt.config

    defaults = salt.config.DEFAULT_MASTER_OPTS
    written = (key for key in _WINREPO_KEYS if _items(opts.get(key)) != list(defaults[key]))
    return bool(opts.get("winrepo_provider")) or any(opts.get(key) for key in written)


def _items(listed: object) -> list[Any]:
    return list(listed) if isinstance(listed, (list, tuple)) else []


def _mappings(listed: object) -> list[Mapping[str, Any]]:
    return [item for item in _items(listed) if isinstance(item, Mapping)]
