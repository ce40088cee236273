"""Redacts the remotes and locks in the status, and so also in the doctor and the metrics.

Redacting on output covers the files of an earlier release, which may have stored secrets.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._core import redact
from saltext.hotpath._git import configured


def apply(entries: Iterable[dict[str, Any]], opts: config.Opts) -> list[dict[str, Any]]:
    """Return the `entries`, each of which describes a remote or a lock, without secrets."""
    urls = {role: [written for written, _ in configured.remotes(role, opts)] for role in _git.ROLES}
    return [_redacted(entry, urls[entry["role"]]) for entry in entries]


def _redacted(entry: dict[str, Any], configured_urls: list[str]) -> dict[str, Any]:
    shown = dict(entry)
    url_key = "url" if "url" in entry else "remote"
    url = shown[url_key] = redact.remote(entry[url_key])
    if entry.get("last_error"):
        own = [written for written in configured_urls if redact.remote(written).endswith(url)]
        shown["last_error"] = redact.text(entry["last_error"], own)
    if entry["role"] == "winrepo":
        # Salt names a winrepo remote and its folder after the end of its URL, with any query.
        revealing = [
            written
            for written in configured_urls
            if written.rpartition("/")[2] not in redact.remote(written)
        ]
        for key in ("name", "folder", "remote", "path"):
            if shown.get(key):
                shown[key] = redact.text(shown[key], revealing)
    return shown
