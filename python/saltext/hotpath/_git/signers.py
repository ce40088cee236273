"""Reads which keys must have signed a remote's commits.

This does not need the native module, because `withheld` must work without it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from saltext.hotpath import config
from saltext.hotpath._core import redact
from saltext.hotpath._git import configured, remote_settings


class Signers(NamedTuple):
    """The files with the keys that a remote trusts."""

    files: list[str]
    #: Why the setting is invalid. Nothing can be verified then, so nothing is served.
    error: str | None = None


def choose(own_settings: Mapping[str, object], opts: config.Opts) -> Signers | None:
    """Return the signers of a remote with these settings of its own, or None if it needs none."""
    own = own_settings.get("signers")
    if isinstance(own, remote_settings.Unclear):
        return Signers([], f"its signers are {own!r}")
    # An empty string is more likely a template's unset variable than an exemption.
    if own not in (None, ""):
        return _parse(own, f"its signers in {config.GIT_REMOTES.key}")
    return _parse(opts.get(config.GIT_SIGNERS.key), config.GIT_SIGNERS.key)


def _parse(written: Any, subject: str) -> Signers | None:
    is_list = isinstance(written, Sequence) and not isinstance(written, (str, bytes))
    if written is None or written is False or written == "" or (is_list and not written):
        return None
    items = list(written) if is_list else [written]
    paths = [os.path.expanduser(item.strip()) for item in items if isinstance(item, str)]
    if len(paths) == len(items) and all(map(_is_absolute_path, paths)):
        return Signers(sorted(set(paths)))
    # The value is not quoted, because it may be a key that was pasted in place of its path.
    return Signers([], f"{subject} must be an absolute path, or a list of them")


def _is_absolute_path(text: str) -> bool:
    return text.startswith("/") and text.isprintable()


def of_entry(role: str, opts: config.Opts, entry: object) -> Signers | None:
    """Return the signers of an item in a list of remotes, without validating that item."""
    for written, options in configured.remotes_of(entry):
        branch, url = configured.split_branch(role, opts, written.strip())
        if role == "git_pillar" and configured.is_on_demand(entry, opts):
            own = remote_settings.of_on_demand(url, configured.without_on_demand(opts))
        else:
            name = None if options.get("name") is None else str(options["name"])
            own = remote_settings.of(remote_settings.target_of(role, name, branch, url), opts)
        if found := choose(own, opts):
            return found
    return None


def written(entry: object) -> str:
    """Return the text of an item in a list of remotes, without its options."""
    return next((text for text, _ in configured.remotes_of(entry)), "")


def requiring(role: str, opts: config.Opts) -> list[str]:
    """Return the redacted remotes of `role` that have signers."""
    entries = configured.entries(role, opts)
    return [redact.remote(written(entry)) for entry in entries if of_entry(role, opts, entry)]
