"""Has Salt 3008's publisher send the events that it has read at once in one write to each listener.

Salt runs a task and several turns of its loop for each event, and wakes each listener for it. The
frames are the same, since this Salt passes them on as it has read them.
"""

from __future__ import annotations

import asyncio
from typing import Any

#: A group ends at this size, so the publisher's loop gets a turn.
_MAX_BYTES = 16 * 1024


class Groups:
    """Gathers frames until the next turn of the loop, which is when Salt would send the first."""

    def __init__(self, transport: Any) -> None:
        self._transport = transport
        #: The frames of the group that still takes more, and the task that will send them.
        self._open: tuple[bytearray, asyncio.Task[None]] | None = None

    @staticmethod
    def can_take(event: object) -> bool:
        """Return whether the publisher of a master without a cluster only passes `event` on."""
        if not isinstance(event, bytes) or event.startswith(b"cluster/"):
            return False
        return event.partition(b"\n\n")[0].isascii()  # Salt drops a tag that is not UTF-8.

    async def add(self, frame: bytes) -> None:
        if self._open is None:
            frames = bytearray()
            self._open = frames, asyncio.create_task(self._send(frames))
        frames, sending = self._open
        frames += frame
        if len(frames) >= _MAX_BYTES:
            self.end()
            await sending

    def end(self) -> None:
        """Put later frames behind any event that Salt is about to send by itself."""
        self._open = None

    async def _send(self, frames: bytearray) -> None:
        if self._open and self._open[0] is frames:
            self.end()
        await self._transport.publish_payload(None, raw_payload=bytes(frames))
