"""Lists the git remotes in a config. Monitoring and the review both go by this listing.

It reads the options as they are written, so it works under any provider and without the native
module.
"""

from __future__ import annotations

import glob
from collections.abc import Iterator, Mapping
from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._git import scope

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
        if isinstance(entry, (str, Mapping)):
            yield from remotes_of(entry)


def remotes_of(entry: object) -> Iterator[tuple[str, dict[str, Any]]]:
    """Like `remotes`, for one item of a list. The options may be a list or a plain mapping."""
    for written, options in (entry if isinstance(entry, Mapping) else {str(entry): ()}).items():
        items = [options] if isinstance(options, Mapping) else _mappings(options)
        yield str(written), {key: item[key] for item in items for key in item}


def split_branch(role: str, opts: config.Opts, text: str) -> tuple[str, str]:
    """Split a remote into its branch, which may be the role's default, and its URL."""
    words = text.split(None, 1)
    if role == "gitfs" or len(words) < 2 or text.startswith("/") or "://" in words[0]:
        return str(opts.get(f"{role}_branch") or "master"), text
    return words[0], words[1]


def without_on_demand(opts: config.Opts) -> config.Opts:
    """Return `opts` without the ``ext_pillar`` that Salt has appended at a minion's request."""
    pillar_compile, sources = scope.pillar_compile.get(), _items(opts.get("ext_pillar"))
    if pillar_compile and pillar_compile.on_demand and sources[-1:] == [pillar_compile.on_demand]:
        return {**opts, "ext_pillar": sources[:-1]}
    return opts


def is_on_demand(entry: object, opts: config.Opts) -> bool:
    """Return whether a pillar remote may be a minion's, and is not also the operator's."""
    pillar_compile = scope.pillar_compile.get()
    if not (pillar_compile and pillar_compile.on_demand):
        return False
    return entry not in entries("git_pillar", without_on_demand(opts))


def can_serve(provider: str | None, role: str, opts: config.Opts) -> bool:
    """Return whether stock's `provider` exists, and takes the credentials that `role` has."""
    import salt.utils.gitfs as stock

    own = {key for _, options in remotes(role, opts) for key in options}
    has_credentials = any(key in own or opts.get(f"{role}_{key}") for key in stock.AUTH_PARAMS)
    return provider is not None and (provider in stock.AUTH_PROVIDERS or not has_credentials)


def without_stock_provider(opts: config.Opts) -> list[str]:
    """Return the roles in use that no stock provider could serve if ours stood down."""
    from saltext.hotpath._git import transports

    return [
        role
        for role in in_use(opts)
        if _git.is_named(role, opts) or not opts.get(f"{role}_provider")
        if not can_serve(transports.stock_provider(), role, opts)
    ]


def stock_lock_files(folder: str) -> list[str]:
    """Return the update locks in a remote's `folder`. With ``__env__`` each branch has its own."""
    patterns = (f"{glob.escape(folder)}/{branch}/update.lk" for branch in ("*", "*/*"))
    return [path for pattern in patterns for path in glob.glob(pattern)]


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
