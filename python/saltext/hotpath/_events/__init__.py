"""The ``events`` part: makes events and job returns cheaper for a master.

`writer` puts events on the bus without Salt's threads. `listeners` runs in the bus's publisher, and
tells the writers through `flow` when to slow down. `groups` and `reader` make the way to a listener
cheaper. `job_cache` spares a return the read of its job. See ``docs/internals/events.md``.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from saltext.hotpath._events.flow import Flow

PART = "events"

#: Set by a master that has the part on, before it forks. None in any other program.
current: Flow | None = None
