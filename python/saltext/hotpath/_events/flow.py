"""Flow control between the writers to a master's event bus and its publisher, in shared memory.

Nothing here takes a lock, so a process that is killed or stopped holds up no other.
"""

from __future__ import annotations

import math
import mmap
import os
import time

#: The length of each table. A collision only ends a wait early, or at worst loses a count.
_SLOTS = 1024
_POLL_SECONDS = 0.001


def _shared_floats(count: int) -> memoryview[float]:
    """Return zeros that every process forked from now on shares."""
    return memoryview(mmap.mmap(-1, 8 * count)).cast("d")


class Counter:
    """A sum to which any process may add. Each has a slot of its own, by its pid."""

    def __init__(self) -> None:
        self._slots = _shared_floats(_SLOTS)

    def add(self, amount: float) -> None:
        self._slots[os.getpid() % _SLOTS] += amount

    def total(self) -> float:
        return sum(self._slots)


class Flow:
    """Whether the listeners keep up, and which events the publisher has reached."""

    def __init__(self) -> None:
        self.written_directly = Counter()
        self.wait_seconds = Counter()
        #: Zero at first, so that writers leave the work to Salt until the publisher has reported.
        self._behind_since = _shared_floats(1)
        #: The hashes of the events that writers wait for. Forked processes hash alike.
        self._awaited = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")

    def set_behind_since(self, moment: float) -> None:
        """Record the monotonic time since which a listener is behind, or infinity if none is."""
        self._behind_since[0] = moment

    def is_clear(self) -> bool:
        """Return whether every listener keeps up."""
        return self._behind_since[0] == math.inf

    def wait_for_listeners(self, seconds: float, *, patience: float) -> float:
        """Wait up to `seconds` for every listener to catch up, and return the time that it took.

        A listener that has been behind for longer than `patience` is not waited for.
        """
        began = now = time.monotonic()
        while not self.is_clear() and now < min(began + seconds, self._behind_since[0] + patience):
            time.sleep(5 * _POLL_SECONDS)
            now = time.monotonic()
        self.wait_seconds.add(now - began)
        return now - began

    def expect(self, event: bytes) -> None:
        """Ask the publisher to confirm `event`, which is about to be written."""
        self._awaited[hash(event) % _SLOTS] = hash(event)

    def confirm(self, event: bytes) -> None:
        """Record that the publisher has reached `event`."""
        if self._is_awaited(event):
            self._awaited[hash(event) % _SLOTS] = 0

    def wait_for_publisher(self, event: bytes, seconds: float) -> bool:
        """Return whether the publisher confirms an expected `event` within `seconds`."""
        deadline = time.monotonic() + seconds
        while self._is_awaited(event):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _is_awaited(self, event: bytes) -> bool:
        return self._awaited[hash(event) % _SLOTS] == hash(event)
