"""Fills each batch from the beacons' queues, and tells the queues what a master has confirmed."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from saltext.hotpath._beacons.base import ByteBudget, Event
from saltext.hotpath._beacons.delivery import MAX_BATCH_BYTES, MAX_EVENT_BYTES, EventBatch
from saltext.hotpath._beacons.journal import EventQueue

#: Takes due events that wait in the beacon of a queue, as `Beacon.take` does.
TakeFromBeacon = Callable[[EventQueue, ByteBudget], tuple[list[Event], int]]


class Batcher:
    """Makes the batches of one minion."""

    def __init__(self, take_from_beacon: TakeFromBeacon) -> None:
        self._take_from_beacon = take_from_beacon
        self._batches = 0
        #: Where the unconfirmed events came from, oldest first: a queue and how many in a row.
        self._unconfirmed: deque[tuple[EventQueue, int]] = deque()

    def fill(self, queues: Sequence[EventQueue], batch_limit: int) -> EventBatch:
        """Give each queue an equal share of the batch, and unused bytes to those that want more.

        This is max-min fair sharing.
        """
        # Rotate the order. Only the first queue is sure to have room for a very large event.
        self._batches += 1
        first = self._batches % max(len(queues), 1)
        queues = [*queues[first:], *queues[:first]]
        batch, size = [], 0
        while queues and size < batch_limit:
            share, wanting_more = max((batch_limit - size) // len(queues), 1), []
            for queue in queues:
                events, cost = self.take(queue, share, max(MAX_BATCH_BYTES - size, 0))
                if events:
                    batch += queue.wrap(events)
                    self._unconfirmed.append((queue, len(events)))
                    size += cost
                wanting_more += [queue] if cost >= share else []
            queues = wanting_more
        return EventBatch(batch, size)

    def take(self, queue: EventQueue, share: int, room: int) -> tuple[list[Event], int]:
        """Take about `share` bytes of events, for a batch that has `room` bytes left."""
        events: list[Event] = []
        cost = 0
        if queue.waiting:
            events, cost = queue.take(share, room, MAX_BATCH_BYTES)
            if not events and room == MAX_BATCH_BYTES:
                # An event that exceeds a batch goes alone.
                events, cost = queue.take(1, MAX_EVENT_BYTES, MAX_EVENT_BYTES)
        # What the queue itself holds is from before a restart, and so is older.
        if cost < min(share, room) and not queue.waiting:
            budget = ByteBudget(share - cost, room - cost, MAX_BATCH_BYTES, queue.overhead)
            newer, newer_cost = self._take_from_beacon(queue, budget)
            if newer:
                queue.mark_taken(len(newer))
                events, cost = events + newer, cost + newer_cost
        queue.events_sent += len(events)
        return events, cost

    def confirm(self, count: int) -> None:
        """Remove the oldest `count` events of the batches so far from their queues."""
        while count and self._unconfirmed:
            queue, run = self._unconfirmed.popleft()
            if run > count:
                self._unconfirmed.appendleft((queue, run - count))
            queue.confirm(min(run, count))
            count -= min(run, count)
