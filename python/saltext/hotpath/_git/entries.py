"""Input validation for lists of remotes. With on-demand pillar, a minion writes that list."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping

import salt.utils.gitfs

from saltext.hotpath import config
from saltext.hotpath._core import redact
from saltext.hotpath._git import configured, scope
from saltext.hotpath._native import GitRemote

log = logging.getLogger(__name__)

#: An optional branch, and a URL with only the schemes and characters that Salt 3006.13 allows.
_STRICT_REMOTE = re.compile(
    r"([^\s:/][^\s:]* )?((https?|ssh|s?ftp|file)://|\w[\w.-]*@)(?!-)[\w.~:/?#\[\]@!$&'()*+,;=-]+",
    re.ASCII,
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f]")


def usable(role: str, opts: config.Opts, entries: Iterable[object]) -> list[object]:
    """Return the `entries` that are safe to fetch, and warn of each of the others."""
    kept = []
    for entry in entries:
        texts = entry if isinstance(entry, Mapping) else [entry]
        is_strict = role == "git_pillar" and _is_untrusted(opts, entry)
        bad = [text for text in texts if isinstance(text, str) and not _is_valid(text, is_strict)]
        if bad:
            log.warning("Skipping the %s remote %r: bad URL", role, redact.remote(bad[0]))
        else:
            kept.append(entry)
    return kept


def git_blocks(sources: object) -> list[list[object]]:
    """Return the remotes of each git source in a value of ``ext_pillar``."""
    sources = sources if isinstance(sources, (list, tuple)) else ()
    blocks = (source.get("git") for source in sources if isinstance(source, Mapping))
    return [list(block) for block in blocks if isinstance(block, (list, tuple))]


def on_demand_source() -> object:
    """Return the ``ext_pillar`` source that a minion has sent for the running compile, if any."""
    pillar_compile = scope.pillar_compile.get()
    return pillar_compile and pillar_compile.on_demand


def _is_untrusted(opts: config.Opts, entry: object) -> bool:
    """Return whether a pillar remote may have come from someone other than the operator."""
    if not (on_demand_source() or hasattr(salt.utils.gitfs.GitBase, "validate_remote")):
        return False
    return entry not in configured.entries("git_pillar", configured.without_on_demand(opts))


def by_url(role: str, opts: config.Opts) -> dict[str, list[object]]:
    """Group the operator's entries by their text without its login."""
    if role == "git_pillar":
        opts = configured.without_on_demand(opts)
    groups: dict[str, list[object]] = {}
    for entry in configured.entries(role, opts):
        text = next(iter(entry), None) if isinstance(entry, Mapping) else entry
        if isinstance(text, str):
            groups.setdefault(GitRemote.without_login(text), []).append(entry)
    return groups


def _is_valid(text: str, is_strict: bool) -> bool:
    words = text.strip().split(None, 1)
    # Git would take a dash for the start of an option, and a newline for a new line of config.
    if any(word.startswith("-") or _CONTROL_CHARACTER.search(word) for word in words):
        return False
    if not is_strict:
        return True
    # Salt's check rejects git://, but that lets a minion do nothing that http:// does not.
    text = re.sub(r"(^| )git://", r"\1http://", text)
    stock_check = getattr(salt.utils.gitfs.GitBase, "validate_remote", None)
    try:
        return bool(_STRICT_REMOTE.fullmatch(text) and (stock_check is None or stock_check(text)))
    except ValueError:
        return False
