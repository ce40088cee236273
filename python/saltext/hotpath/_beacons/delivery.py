"""Flow control for beacon events, so that a slow or absent master loses none.

It is a stop-and-wait protocol: one batch at a time is in flight, the master's reply acknowledges
it, and a batch that fails is sent again. The batch size adapts to the round-trip time. The tracker
does no I/O; ``_hooks/beacon_minion.py`` tells it what the minion's request channel does.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from saltext.hotpath._beacons.base import Event

log = logging.getLogger(__name__)

#: The minion writes a tick's events to its own event bus, from the same loop that reads that bus.
#: So more than a socket buffer (208 KiB) deadlocks it. The margin is for other beacons and framing.
MAX_BATCH_BYTES = 128 * 1024 - 256
MIN_BATCH_BYTES = 16 * 1024

#: In seconds, just under a tick. A batch that is acknowledged this soon does not delay the next
#: one, and only briefly delays a job's return that is queued behind it.
_TARGET_ROUND_TRIP = 0.9
#: In seconds. Salt gives up on a request after three tries of a minute each, but its older request
#: clients may never report that.
_ACK_TIMEOUT = 600
#: A batch crosses the minion's own bus before it is sent, and a busy loop can tick meanwhile. After
#: this many ticks, assume that Salt has dropped it, as it does if the master is lost just then.
_MAX_TICKS_UNSENT = 10


class EventBatch:
    """The events of one tick, and their serialized size in bytes."""

    def __init__(self, events: list[Event], size: int) -> None:
        self.events = events
        self.size = size


class DeliveryTracker:
    """Decides when the next batch may go to the master, and how large it may be."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        #: The size to aim at for the next batch, in bytes.
        self.batch_limit = MAX_BATCH_BYTES
        self._clock = clock
        self._has_had_master = False
        self._is_disconnected = False
        self._is_tracking = True
        #: `on_send` has recognized a batch, so it can be relied on to see the next.
        self._has_seen_send = False
        #: The batch that Salt has been given and has not sent yet.
        self._unsent: EventBatch | None = None
        self._ticks_unsent = 0
        #: The batch that Salt has sent and the master has not acknowledged yet.
        self._in_flight: EventBatch | None = None
        self._sent_at = 0.0
        #: The events to resend, oldest first.
        self._failed = EventBatch([], 0)

    def set_connected(self, is_connected: bool) -> None:
        """Hold events back while a minion that once had a master is disconnected.

        A minion that has never had a master fires its events for its own bus, so they do not wait.
        """
        self._has_had_master |= is_connected
        self._is_disconnected = self._has_had_master and not is_connected

    def stop_tracking(self) -> None:
        """Stop waiting for acks: with several masters, one that is down must not block the rest."""
        self._is_tracking, self.batch_limit = False, MAX_BATCH_BYTES
        self._unsent = self._in_flight = None

    def next_batch(self, take_new: Callable[[int], EventBatch]) -> list[Event]:
        """Return the events that Salt may send now: failed ones first, or else from `take_new`.

        The caller must put them after the events of other beacons, as `on_send` expects.
        """
        if self._in_flight and self._clock() - self._sent_at > _ACK_TIMEOUT:
            self.fail_in_flight()
        if self._is_disconnected or self._in_flight or self._is_waiting_for_send():
            return []
        batch = self._take_failed() if self._failed.events else take_new(self.batch_limit)
        if batch.events and self._is_tracking:
            self._unsent, self._ticks_unsent = batch, 0
        return batch.events

    def _is_waiting_for_send(self) -> bool:
        """Return whether to wait another tick for Salt to send the previous batch."""
        if not (self._unsent and self._has_seen_send):
            return False
        self._ticks_unsent += 1
        if self._ticks_unsent <= _MAX_TICKS_UNSENT:
            return True
        self._queue_for_resend(self._unsent)
        # Salt may send by a path that we do not see. Stop waiting, or each batch would repeat for
        # ever.
        self._unsent, self._has_seen_send = None, False
        return False

    def _take_failed(self) -> EventBatch:
        """Remove about `batch_limit` bytes of the failed events, going by their mean size."""
        events, size = self._failed.events, self._failed.size
        count = min(max(len(events) * self.batch_limit // size, 1), len(events))
        taken_size = size * count // len(events)
        self._failed = EventBatch(events[count:], size - taken_size)
        return EventBatch(events[:count], taken_size)

    def on_send(self, load: Any) -> EventBatch | None:
        """Note that Salt is sending `load` to the master. Return our batch if `load` holds it."""
        events = load.get("events") if isinstance(load, dict) else None
        if not (events and self._unsent and events[-1] == self._unsent.events[-1]):
            return None
        self._in_flight, self._unsent, self._sent_at = self._unsent, None, self._clock()
        self._has_seen_send = True
        return self._in_flight

    def on_ack(self, batch: EventBatch, *, is_delivered: bool) -> None:
        """Record the outcome of sending `batch`. A batch that has timed out is ignored."""
        if batch is not self._in_flight:
            return
        self._in_flight = None
        if is_delivered:
            self._adjust_batch_limit(batch.size, self._clock() - self._sent_at)
        else:
            self._queue_for_resend(batch)

    def _queue_for_resend(self, batch: EventBatch) -> None:
        log.warning("The master has not confirmed %d beacon events: resending", len(batch.events))
        self._failed = EventBatch(
            batch.events + self._failed.events, batch.size + self._failed.size
        )
        self.batch_limit = MIN_BATCH_BYTES

    def _adjust_batch_limit(self, size: int, round_trip: float) -> None:
        """Scale the limit to what the master takes in `_TARGET_ROUND_TRIP` seconds."""
        fitting = int(size * _TARGET_ROUND_TRIP / max(round_trip, 0.001))
        if round_trip <= _TARGET_ROUND_TRIP:
            # A small batch's round trip is mostly latency, so a fast one must not lower the limit.
            fitting = max(fitting, self.batch_limit)
        self.batch_limit = min(max(fitting, MIN_BATCH_BYTES), MAX_BATCH_BYTES)

    def fail_in_flight(self) -> None:
        """Treat the in-flight batch as failed, and queue it for resending."""
        if self._in_flight:
            self.on_ack(self._in_flight, is_delivered=False)
