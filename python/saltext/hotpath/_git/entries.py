"""Leaves out the remotes that must not be fetched. With on-demand pillar, a minion writes them."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Mapping

import salt.utils.gitfs

from saltext.hotpath import config
from saltext.hotpath._core import redact
from saltext.hotpath._git import scope

log = logging.getLogger(__name__)

#: An optional branch, and a URL of the kinds and characters that Salt allows from 3006.13 on.
_PLAIN = re.compile(
    r"([^\s:/][^\s:]* )?((https?|ssh|s?ftp|file)://|\w[\w.-]*@)(?!-)[\w.~:/?#\[\]@!$&'()*+,;=-]+",
    re.ASCII,
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def usable(role: str, opts: config.Opts, entries: Iterable[object]) -> list[object]:
    """Return `entries` without the bad ones, of which it warns."""
    kept = []
    for entry in entries:
        texts = entry if isinstance(entry, Mapping) else [entry]
        is_strict = role == "git_pillar" and _is_foreign(opts, entry)
        bad = [it for it in texts if isinstance(it, str) and not _is_sound(it, is_strict)]
        if bad:
            log.warning("Skipping the %s remote %r: bad URL", role, redact.remote(bad[0]))
        else:
            kept.append(entry)
    return kept


def git_blocks(sources: object) -> list[list[object]]:
    """Return the remotes of each git source in a value of ``ext_pillar``."""
    sources = sources if isinstance(sources, (list, tuple)) else ()
    blocks = (it.get("git") for it in sources if isinstance(it, Mapping))
    return [list(it) for it in blocks if isinstance(it, (list, tuple))]


def _is_foreign(opts: config.Opts, entry: object) -> bool:
    """Return whether a pillar remote may have come from someone other than the operator."""
    compile_, sources = scope.pillar_compile.get(), opts.get("ext_pillar")
    if compile_ and compile_.on_demand:
        # Salt has added the minion's source to the options.
        if isinstance(sources, list) and sources[-1:] == [compile_.on_demand]:
            sources = sources[:-1]
    elif not hasattr(salt.utils.gitfs.GitBase, "validate_remote"):
        return False
    return not any(entry in block for block in git_blocks(sources))


def _is_sound(text: str, is_strict: bool) -> bool:
    words = text.strip().split(None, 1)
    # Git would take a dash for the start of an option, and a newline for a new line of config.
    if any(word.startswith("-") or _CONTROL.search(word) for word in words):
        return False
    if not is_strict:
        return True
    # Salt's check has no git://, which gives a minion nothing that http:// does not.
    text = re.sub(r"(^| )git://", r"\1http://", text)
    stock_check = getattr(salt.utils.gitfs.GitBase, "validate_remote", None)
    try:
        return bool(_PLAIN.fullmatch(text) and (stock_check is None or stock_check(text)))
    except ValueError:
        return False
