"""Turns the records that git updates leave in the spool into ``salt/hotpath/git/updated``.

Unlike an alert, each record is sent: none replaces another, and there is no limit on the rate.
``src/git/fetch/announce.rs`` writes the records, and bounds their number.
"""

from __future__ import annotations

import json
import posixpath
import time
from collections.abc import Callable
from typing import Any

import salt.utils.msgpack
import salt.utils.stringutils

from saltext.hotpath import config
from saltext.hotpath._core import alerts, log_once
from saltext.hotpath._git import changes

TAG = f"{alerts.TAG_PREFIX}git/updated"
MAX_REFS = 100
MAX_BYTES = 256 << 10

_FORMAT = "hotpath-git-change 1"
#: The seconds that a record waits. A reader may serve the old commit for 100 ms after a
#: publication: see ``src/git/cache/freshness.rs``.
_SETTLING_TIME = 0.15
#: The most bytes that msgpack adds to a string.
_STRING_OVERHEAD = 5

Event = dict[str, Any]


def deliver(opts: config.Opts, send: Callable[[Event, str], bool]) -> None:
    """Send the records that are ready, oldest first. Each stays until the bus has accepted it."""
    # Salt cuts a larger event down, in a way that a reactor could not tell from a small change.
    max_bytes = min(MAX_BYTES, int(opts["max_event_size"]) // 2)
    for path in sorted(alerts.spool(opts).glob(f"*.{changes.READY}")):
        if 0 <= time.time() - path.stat().st_ctime < _SETTLING_TIME:
            return
        try:
            event = _event(path.read_bytes(), max_bytes)
        except (ValueError, TypeError, LookupError, PermissionError) as error:
            log_once.warning(f"An event {TAG} is lost, as its record cannot be read: {error!r}")
            event = None
        if event and not send(event, TAG):
            return
        path.unlink()


def _event(record: bytes, max_bytes: int) -> Event | None:
    """Return the event's data, or None if no ref that has changed is served."""
    form, changed_at, label, rows, is_truncated = salt.utils.msgpack.unpackb(record, raw=False)
    if form != _FORMAT:
        raise ValueError("it has another format")
    subject, views = json.loads(label)
    refs = []
    for (index, requested, serving), old, new, paths, lacks_paths in rows:
        view = changes.View(**views[index])
        if view.reference is None and not _is_exposed(view, requested):
            continue
        refs.append(
            {
                "ref": serving,
                "saltenv": view.saltenv or (requested if view.reference is None else None),
                "old": old,
                "new": new,
                "paths": [posixpath.join(view.mountpoint, path) for path in paths],
                "truncated": lacks_paths,
            }
        )
    if not (refs or is_truncated):
        return None
    kept = _within_bounds(refs, max_bytes - _size(subject))
    is_truncated = is_truncated or len(kept) < len(refs) or any(ref["truncated"] for ref in kept)
    return {**subject, "refs": kept, "truncated": is_truncated, "time": changed_at}


def _is_exposed(view: changes.View, saltenv: str) -> bool:
    is_allowed = salt.utils.stringutils.check_whitelist_blacklist
    return bool(is_allowed(saltenv, whitelist=view.whitelist, blacklist=view.blacklist))


def _within_bounds(refs: list[Event], room: int) -> list[Event]:
    """Return as much of `refs` as fits in `room` bytes. Paths are left out before refs are."""
    kept = []
    for ref in refs[:MAX_REFS]:
        size = _size({**ref, "paths": []})
        if size > room:
            break
        room -= size
        kept.append(ref)
    for ref in kept:
        for count, path in enumerate(ref["paths"]):
            size = len(path.encode()) + _STRING_OVERHEAD
            if size > room:
                ref.update(paths=ref["paths"][:count], truncated=True)
                break
            room -= size
    return kept


def _size(value: object) -> int:
    return len(salt.utils.msgpack.packb(value))
