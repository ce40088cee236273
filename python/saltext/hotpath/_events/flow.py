"""Flow control between the writers to a master's event bus and its publisher, in shared memory.

Nothing here takes a lock, so a process that is killed or stopped holds up no other.
"""

from __future__ import annotations

import math
import mmap
import os
import time
from collections.abc import Callable

#: The length of each table. A collision only ends a wait early, or at worst loses a count.
_SLOTS = 1024
_POLL_SECONDS = 0.001
#: In seconds. A listener that has been behind for longer is slow, and not just waiting for a CPU.
_BRIEF_LAG = 1.0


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
        self._is_at_risk = _shared_floats(1)
        #: The hashes of the events that writers wait for. Forked processes hash alike.
        self._awaited = memoryview(mmap.mmap(-1, 8 * _SLOTS)).cast("q")

    def report(self, behind_since: float, *, is_at_risk: bool) -> None:
        """Record the monotonic time since which a listener is behind, or infinity if none is.

        `is_at_risk` says that a listener which still reads is halfway to being dropped.
        """
        self._behind_since[0], self._is_at_risk[0] = behind_since, float(is_at_risk)

    def is_clear(self) -> bool:
        """Return whether every listener keeps up."""
        return self._behind_since[0] == math.inf

    def wait_out_brief_lag(self, seconds: float) -> float:
        """Wait up to `seconds` for listeners that have just fallen behind. Return the wait."""
        return self._wait(lambda now: 0 <= now - self._behind_since[0] < _BRIEF_LAG, seconds)

    def wait_out_risk(self, seconds: float) -> float:
        """Wait up to `seconds` until no listener is at risk. Return the wait."""
        return self._wait(lambda _: bool(self._is_at_risk[0]), seconds)

    def _wait(self, must_wait: Callable[[float], bool], seconds: float) -> float:
        began = now = time.monotonic()
        while must_wait(now) and now < began + seconds:
            time.sleep(min(5 * _POLL_SECONDS, began + seconds - now))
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
