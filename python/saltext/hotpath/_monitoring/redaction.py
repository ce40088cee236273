"""Redacts the remotes and locks of the status, from which the doctor and the metrics are made.

This happens as they are shown, since an earlier release may have stored them with their secrets.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from saltext.hotpath import _git, _git_roles, config
from saltext.hotpath._core import redact


def apply(entries: Iterable[dict[str, Any]], opts: config.Opts) -> list[dict[str, Any]]:
    """Return the `entries`, each of which describes a remote or a lock, without secrets."""
    configured = {
        role: [written for written, _ in _git_roles.remotes(role, opts)] for role in _git.ROLES
    }
    return [_redacted(entry, configured[entry["role"]]) for entry in entries]


def _redacted(entry: dict[str, Any], configured: list[str]) -> dict[str, Any]:
    shown = dict(entry)
    url_key = "url" if "url" in entry else "remote"
    url = shown[url_key] = redact.remote(entry[url_key])
    if entry.get("last_error"):
        own = [written for written in configured if redact.remote(written).endswith(url)]
        shown["last_error"] = redact.text(entry["last_error"], own)
    if entry["role"] == "winrepo":
        # Salt names a winrepo remote and its folder after the end of its URL, with any query.
        revealing = [it for it in configured if it.rpartition("/")[2] not in redact.remote(it)]
        for key in ("name", "folder", "remote", "path"):
            if shown.get(key):
                shown[key] = redact.text(shown[key], revealing)
    return shown
