"""Shows each event in the bus's publisher to the monitor of listeners, before Salt publishes it.

The publisher is ``salt.utils.event.EventPublisher`` in Salt 3006, and from 3007 on it is
``salt.channel.server.MasterPubServerChannel``.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath import _events

if TYPE_CHECKING:
    from saltext.hotpath._events.flow import Flow
    from saltext.hotpath._events.listeners import Monitor

#: Salt 3006 keeps a listener that never reads, unless ``ipc_write_buffer`` is set. After this many
#: seconds, when later Salts would have dropped it, such a listener no longer counts.
_IGNORE_AFTER = 60
#: Salt 3008's default. It also keeps a listener well within 3007's limit, which is a time.
_MAX_EVENTS = 10_000


def wrap(module: ModuleType) -> None:
    if publisher := vars(module).get("MasterPubServerChannel"):
        publisher.publish_payload = _monitored(publisher.publish_payload, _monitor_of_channel)
    elif publisher := vars(module).get("EventPublisher"):
        publisher.handle_publish = _monitored(publisher.handle_publish, _monitor_of_publisher)


def _monitored(stock: Any, create: Callable[[Any, Flow], Monitor]) -> Any:
    @functools.wraps(stock)
    def publish(self: Any, event: Any, *args: Any, **kwargs: Any) -> Any:
        if flow := _events.current:
            try:
                if "_hotpath_monitor" not in vars(self):
                    self._hotpath_monitor = create(self, flow)
                if isinstance(event, bytes):
                    self._hotpath_monitor.on_event(event)
            except Exception as error:
                _give_up(flow, error)
        return stock(self, event, *args, **kwargs)

    return publish


def _give_up(flow: Flow, error: Exception) -> None:
    """Leave every write to Salt: direct ones are not safe while nobody watches the listeners."""
    from saltext.hotpath._core import parts

    _events.current = None
    flow.report(0, is_at_risk=False)
    parts.stand_down(_events.PART, f"the event bus's publisher is not as expected ({error!r})")


def _monitor_of_channel(channel: Any, flow: Flow) -> Monitor:
    from saltext.hotpath._events.listeners import Monitor

    def streams() -> list[Any]:
        return [client.stream for client in channel.transport.pub_server.clients]

    # To Salt's queue, a size below 1 is no limit.
    max_events = max(channel.opts.get("pub_server_write_queue_size", _MAX_EVENTS), 0) or math.inf
    return Monitor(flow, streams, channel.io_loop, max_events=max_events)


def _monitor_of_publisher(process: Any, flow: Flow) -> Monitor:
    from saltext.hotpath._events.listeners import Monitor

    ignore_after = math.inf if process.opts.get("ipc_write_buffer") else _IGNORE_AFTER
    return Monitor(
        flow, lambda: process.publisher.streams, process.io_loop, ignore_after=ignore_after
    )
