"""A minion's journal: the beacons' unconfirmed events, and the state that outlives a restart.

The native `BeaconJournal` stores bytes. This module says what they mean.
"""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import salt.payload

from saltext.hotpath._core import log_once, store
from saltext.hotpath.config import Opts

if TYPE_CHECKING:
    from saltext.hotpath._native import Watcher

log = logging.getLogger(__name__)

Event = dict[str, Any]

#: The kind of queue for a stock or custom beacon. Its events are stored as Salt has wrapped them.
FOREIGN = "foreign"

#: A queue that is bounded to some number of events is also bounded to this many bytes for each.
_BYTES_PER_EVENT = 512
_MIN_QUEUE_BYTES = 4 << 20
#: The start of the key of the state that has an inotify beacon's paths.
_PATHS = "paths/"
#: In seconds. An inotify beacon that appears later than this after the start is taken to be new.
_STARTUP = 60


def folder(opts: Opts) -> str:
    """Return the folder of a minion's journal. Minions and proxies may share a ``cachedir``."""
    return os.path.join(opts["cachedir"], "hotpath", "journals", store.digest(opts.get("id")))


class Journal:
    """The queues and states of one minion. With no `path`, they are only kept in memory."""

    def __init__(self, minion_id: str, path: str | None) -> None:
        from saltext.hotpath._native import BeaconJournal

        self.minion_id = minion_id
        self.native = BeaconJournal(path)
        self._queues: dict[str, EventQueue] = {}
        self._states = self.native.states()
        self._uncommitted: set[str] = set()
        self._opened_at = time.monotonic()
        #: The inotify beacons whose gap has been marked, or that have none.
        self._accounted_for: set[str] = set()
        for key in [key for key in self._states if key.startswith(_PATHS)]:
            if self.native.previous_ending() != "clean":
                self._mark_gap(key.removeprefix(_PATHS), self.recall(key))
            self.remember(key, None)

    def queue(self, kind: str, name: object) -> EventQueue:
        """Return the queue of the beacon `name`. `kind` is that of our beacon, or `FOREIGN`."""
        key = f"{kind}/{name}"
        if key not in self._queues:
            self._queues[key] = EventQueue(self, kind, str(name))
        return self._queues[key]

    def queues(self) -> Iterable[EventQueue]:
        return self._queues.values()

    def backlogged(self) -> list[EventQueue]:
        """Return the queues in which events wait, whether or not their beacons are configured."""
        return [self.queue(*key.split("/", 1)) for key in self.native.backlogged()]

    def recall(self, key: str) -> Any:
        """Return the state `key`, which may be from before a restart, or None."""
        return _loads(self._states[key]) if key in self._states else None

    def remember(self, key: str, value: object) -> None:
        """Set the state `key`, or delete it if `value` is None. It is saved after `commit`."""
        if value is None:
            self._states.pop(key, None)
        else:
            self._states[key] = _dumps(value)
        self._uncommitted.add(key)

    def commit(self) -> None:
        """Let the new states be saved. Queue first the events that they account for."""
        while self._uncommitted:
            key = self._uncommitted.pop()
            self.native.set_state(key, self._states.get(key, b""))
        self._log_warnings()

    def _log_warnings(self) -> None:
        for warning in self.native.take_warnings():
            log_once.warning(f"The beacons' journal {warning}")

    def note_paths(self, name: str, paths: list[str] | None) -> None:
        """Record the paths of an inotify beacon, each of which has a gap if the minion crashes."""
        encoded = None if paths is None else list(map(os.fsencode, paths))
        is_starting = time.monotonic() - self._opened_at < _STARTUP
        if encoded and is_starting and self.native.previous_ending() == "damaged":
            # The damage may have taken the record of these paths.
            self._mark_gap(name, encoded)
        self._accounted_for.add(name)
        self.remember(_PATHS + name, encoded)

    def note_stall(self, name: str) -> None:
        """Mark the gap of an inotify beacon that is stalled when the minion stops."""
        self._push_overflows(name, self.recall(f"{_PATHS}{name}") or [])

    def _mark_gap(self, name: str, paths: list[bytes]) -> None:
        if name in self._accounted_for:
            return
        self._accounted_for.add(name)
        if self.native.previous_ending() == "interrupted":
            cause = "the minion was killed, or could not save all its events"
            log.warning("The beacon %r sends IN_Q_OVERFLOW: %s", name, cause)
        self._push_overflows(name, paths)

    def _push_overflows(self, name: str, paths: list[bytes]) -> None:
        from saltext.hotpath._native import encode_overflow_event

        for path in paths:
            self.queue("inotify", name).push_bytes(encode_overflow_event(path))

    def close(self) -> None:
        """Save all but the uncommitted states, whose tick was cut short before its events."""
        self.native.close()
        self._log_warnings()


class EventQueue:
    """One beacon's events, from when they happen until a master has confirmed them.

    An inotify beacon's new events wait in its watcher, and the queue only *mirrors* them.
    """

    def __init__(self, journal: Journal, kind: str, name: str) -> None:
        self.journal = journal
        self.kind = kind
        self.name = name
        #: The name of the beacon's module in Salt's loader.
        self.module = name if kind == FOREIGN else kind
        #: The most events that may wait. The oldest are dropped.
        self.limit = 1_000_000
        #: The beacon pauses until the queue `is_half_empty`, so no event is dropped.
        self.is_paced = False
        self.events_sent = 0
        self.overflows = 0
        self.last_overflow: float | None = None
        self._native = journal.native
        self._key = f"{kind}/{name}"

    @property
    def waiting(self) -> int:
        """How many events `take` has yet to return."""
        return self._native.waiting(self._key)

    def is_half_empty(self) -> bool:
        size = self._native.size(self._key)
        return 2 * self.waiting < self.limit and 2 * size < _max_bytes(self.limit)

    @property
    def overhead(self) -> int:
        """How many bytes `wrap` adds to an event, with the keys of a file event."""
        if self.kind == FOREIGN:
            return 0
        return _overhead(self.journal.minion_id, self.name, self.module)

    def push(self, event: Event, max_size: int) -> bool:
        """Queue `event`, unless it takes more than `max_size` bytes. Return whether it does fit."""
        serialized = _dumps(event)
        fits = len(serialized) + self.overhead <= max_size
        if fits:
            self.push_bytes(serialized)
        return fits

    def push_bytes(self, event: bytes) -> None:
        limit = sys.maxsize if self.is_paced else self.limit
        if self._native.push(self._key, event, limit, _max_bytes(limit)):
            self.count_loss("drops its oldest events: too many wait for the master")

    def count_loss(self, warning: str) -> None:
        log_once.warning(f"The beacon {self.name!r} {warning}")
        self.overflows += 1
        self.last_overflow = time.time()

    def mirror(self, watcher: Watcher, paths: list[str], backlog: int) -> None:
        """Keep a copy of each new event of `watcher`, which watches `paths`."""
        self.limit = backlog
        self.journal.note_paths(self.name, paths)
        self._native.mirror(self._key, watcher, _max_bytes(backlog))

    def end_mirror(self) -> None:
        """Drop the events that wait, since the inotify beacon has left the config."""
        self.journal.note_paths(self.name, None)
        self._native.discard(self._key)

    def take(self, share: int, limit: int, max_event: int) -> tuple[list[Event], int]:
        """Return the oldest waiting events, which cost about `share` bytes, and their cost."""
        if self.kind == "inotify":
            return self._native.take_file_events(self._key, share, limit, max_event, self.overhead)
        taken, cost = self._native.take(self._key, share, limit, self.overhead)
        return list(map(_loads, taken)), cost

    def mark_taken(self, count: int) -> None:
        """Note that `count` of the mirrored events were taken from the watcher."""
        self._native.mark_taken(self._key, count)

    def confirm(self, count: int) -> None:
        """Remove the oldest `count` taken events."""
        self._native.confirm(self._key, count)

    def wrap(self, events: list[Event]) -> list[Event]:
        """Wrap and tag `events` as Salt does with those that ``beacon()`` returns."""
        if self.kind == FOREIGN:
            return events
        return _wrap(events, self.journal.minion_id, self.name, self.module)

    def describe(self) -> dict[str, Any]:
        return {
            "backlog": self.waiting,
            "backlog_limit": self.limit,
            "overflows": self.overflows,
            "last_overflow": self.last_overflow,
        }


def _max_bytes(events: int) -> int:
    return min(max(events * _BYTES_PER_EVENT, _MIN_QUEUE_BYTES), 1 << 40)


def _dumps(value: object) -> bytes:
    """Serialize `value` as the minion's event bus does, which keeps text and bytes apart."""
    return bytes(salt.payload.dumps(value, use_bin_type=True))


def _loads(serialized: bytes) -> Any:
    return salt.payload.loads(serialized, encoding="utf-8")


def _wrap(events: list[Event], minion_id: str, name: str, module: str) -> list[Event]:
    prefix = f"salt/beacon/{minion_id}/{name}/"
    for event in events:
        event.setdefault("id", minion_id)
    return [
        {"tag": prefix + event.pop("tag"), "data": event, "beacon_name": module} for event in events
    ]


@functools.lru_cache(maxsize=1024)
def _overhead(minion_id: str, name: str, module: str) -> int:
    (empty,) = _wrap([{"tag": "", "path": "", "change": ""}], minion_id, name, module)
    # A long string's msgpack header is two bytes longer, for both the tag and the path.
    return len(salt.payload.dumps(empty)) + 2 * 2
