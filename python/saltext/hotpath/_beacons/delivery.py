"""Flow control for beacon events, so that a slow or absent master loses none.

It is a stop-and-wait protocol: one batch at a time is in flight, the master's reply acknowledges
it, and a batch that fails is sent again. With several masters, any one's reply will do. The batch
size adapts to the round-trip time. The tracker does no I/O; `masters` tells it what the minion's
request channels do.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from saltext.hotpath._beacons.base import Event

log = logging.getLogger(__name__)

#: The minion writes a tick's events to its own event bus, from the same loop that reads that bus.
#: So more than a socket buffer (208 KiB) deadlocks it. The margin is for other beacons and framing.
MAX_BATCH_BYTES = 128 * 1024 - 256
MIN_BATCH_BYTES = 16 * 1024
#: A stock or custom beacon's event cannot be split. It may fill the socket buffer alone.
MAX_EVENT_BYTES = 200 * 1024

#: In seconds, just under a tick. A batch that is acknowledged this soon does not delay the next
#: one, and only briefly delays a job's return that is queued behind it.
_TARGET_ROUND_TRIP = 0.9
#: In seconds. Salt gives up on a request after three tries of a minute each, but its older request
#: clients may never report that.
_ACK_TIMEOUT = 600
#: In seconds. Once one master has failed or has newly connected, the others have this long to
#: reply. A request to a master that is down takes minutes to fail.
_OTHERS_TIMEOUT = 10
#: In seconds. Masters that are up sign a minion in at about the same time. The first batch waits
#: this long for the others, or the events from before a restart would reach only the fastest.
_SIGN_IN_TIMEOUT = 5
#: In seconds. A stop waits for the reply to a batch that is younger than this.
_STOP_TIMEOUT = 4
#: A batch crosses the minion's own bus before it is sent, and a busy loop can tick meanwhile. After
#: this many ticks, assume that Salt has dropped it, as it does if the master is lost just then.
_MAX_TICKS_UNSENT = 10


class EventBatch:
    """The events of one tick, and their serialized size in bytes."""

    def __init__(self, events: list[Event], size: int) -> None:
        self.events = events
        self.size = size


class DeliveryTracker:
    """Decides when the next batch may go to the masters, and how large it may be.

    `on_done` is called with a count whenever that many of the oldest events need no resending.
    """

    def __init__(
        self,
        on_done: Callable[[int], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        #: The size to aim at for the next batch, in bytes.
        self.batch_limit = MAX_BATCH_BYTES
        self._on_done = on_done
        self._clock = clock
        #: The minion has had a master, or expects one.
        self.has_master = False
        self._is_disconnected = False
        self._first_connected_at = math.inf
        self._is_tracking = True
        #: `on_send` can be relied on to see the next batch.
        self._sees_sends = False
        #: The batch that Salt has been given and has not sent yet.
        self._unsent: EventBatch | None = None
        self._ticks_unsent = 0
        self._given_at = 0.0
        #: The batch that Salt has sent and no master has acknowledged yet.
        self._in_flight: EventBatch | None = None
        #: Those who have sent that batch to their master, and may still get a reply.
        self._senders: set[object] = set()
        self._sent_at = 0.0
        self._ack_deadline = math.inf
        self._stops_at = math.inf
        #: The events to resend, oldest first.
        self._failed = EventBatch([], 0)

    def expect_master(self, *, sees_sends: bool = True) -> None:
        """Make events wait for a master, even before the first connection."""
        if not self.has_master:
            self.has_master, self._sees_sends = True, sees_sends

    def set_connected(self, is_connected: bool, *, has_all_masters: bool = True) -> None:
        """Hold events back while a minion that has had a master, or expects one, is disconnected.

        Any other minion fires its events for its own bus, so they do not wait.
        """
        self.has_master |= is_connected
        if is_connected:
            self._first_connected_at = min(self._first_connected_at, self._clock())
        has_waited = self._clock() >= self._first_connected_at + _SIGN_IN_TIMEOUT
        is_ready = is_connected and (has_all_masters or has_waited)
        self._is_disconnected = self.has_master and not is_ready

    def stop_tracking(self) -> None:
        """Never wait for an ack, since the minion itself needs the events."""
        self._is_tracking = False

    def stop_sending(self, after: float) -> None:
        """Start no batch later than `after` seconds from now, since the minion is stopping."""
        self._stops_at = min(self._stops_at, self._clock() + after)

    def expects_reply_soon(self) -> bool:
        is_pending = bool(self._in_flight or (self._unsent and self._sees_sends))
        return is_pending and self._clock() - self._given_at < _STOP_TIMEOUT

    def next_batch(self, take_new: Callable[[int], EventBatch]) -> list[Event]:
        """Return the events that Salt may send now: failed ones first, or else from `take_new`.

        The caller must put them after any events that it does not track, as `on_send` expects.
        """
        if self._in_flight and self._clock() > self._ack_deadline:
            self._fail(self._in_flight)
        if self._is_disconnected or self._in_flight or self._is_waiting_for_send():
            return []
        if self._clock() >= self._stops_at:
            return []
        batch = self._take_failed() if self._failed.events else take_new(self.batch_limit)
        if not self._is_tracking:
            self._on_done(len(batch.events))
        elif batch.events:
            self._unsent, self._ticks_unsent, self._given_at = batch, 0, self._clock()
        return batch.events

    def _is_waiting_for_send(self) -> bool:
        """Return whether to wait another tick for Salt to send the previous batch."""
        if not self._unsent:
            return False
        self._ticks_unsent += 1
        if not self._sees_sends:
            self._on_done(len(self._unsent.events))
        elif self._ticks_unsent <= _MAX_TICKS_UNSENT:
            return True
        else:
            self._queue_for_resend(self._unsent)
        # Salt may send by a path that we do not see. Stop waiting, or each batch would repeat for
        # ever.
        self._unsent, self._sees_sends = None, False
        return False

    def _take_failed(self) -> EventBatch:
        """Remove about `batch_limit` bytes of the failed events, going by their mean size."""
        events, size = self._failed.events, self._failed.size
        count = min(max(len(events) * self.batch_limit // size, 1), len(events))
        taken_size = size * count // len(events)
        self._failed = EventBatch(events[count:], size - taken_size)
        return EventBatch(events[:count], taken_size)

    def on_send(self, load: Any, sender: object = None) -> EventBatch | None:
        """Note that `sender` is sending `load`. Return our batch if `load` holds it."""
        events = load.get("events") if isinstance(load, dict) else None
        batch = self._unsent or self._in_flight
        # The text is compared since an event with a NaN does not equal its own copy.
        if not (
            batch and isinstance(events, list) and repr(events[-1:]) == repr(batch.events[-1:])
        ):
            return None
        if self._unsent:
            self._in_flight, self._unsent, self._sees_sends = batch, None, True
            self._senders, self._sent_at = set(), self._clock()
            self._ack_deadline = self._sent_at + _ACK_TIMEOUT
        self._senders.add(sender)
        return batch

    def on_ack(self, batch: EventBatch, sender: object = None, *, is_delivered: bool) -> None:
        """Record the outcome of one send of `batch`. A batch that is settled is ignored."""
        if batch is not self._in_flight:
            return
        self._senders.discard(sender)
        if is_delivered:
            self._in_flight = None
            self._adjust_batch_limit(batch.size, self._clock() - self._sent_at)
            self._on_done(len(batch.events))
        elif self._senders:
            self._ack_deadline = min(self._ack_deadline, self._clock() + _OTHERS_TIMEOUT)
        else:
            self._fail(batch)

    def on_new_channel(self, sender: object) -> None:
        """Note that `sender` has connected. A reply on its previous channel will never come."""
        if self._in_flight:
            self.on_ack(self._in_flight, sender, is_delivered=False)

    def _fail(self, batch: EventBatch) -> None:
        self._in_flight = None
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
