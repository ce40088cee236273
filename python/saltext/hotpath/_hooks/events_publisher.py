"""Shows each event in the bus's publisher to the monitor of listeners, before Salt publishes it.

The publisher is ``salt.utils.event.EventPublisher`` in Salt 3006, and from 3007 on it is
``salt.channel.server.MasterPubServerChannel``. Recent ones also get to send events in groups.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath import _events
from saltext.hotpath._hooks import _shape

if TYPE_CHECKING:
    from saltext.hotpath._events.flow import Flow
    from saltext.hotpath._events.groups import Groups
    from saltext.hotpath._events.listeners import Monitor

#: Salt 3006 keeps a listener that never reads, unless ``ipc_write_buffer`` is set. After this many
#: seconds, when later Salts would have dropped it, such a listener no longer counts.
_IGNORE_AFTER = 60
#: Salt 3008's default. It also keeps a listener well within 3007's limit, which is a time.
_MAX_EVENTS = 10_000


def wrap(module: ModuleType) -> None:
    if publisher := vars(module).get("MasterPubServerChannel"):
        publish = publisher.publish_payload
        if "raw_payload" in _shape.parameters_of(publish):
            publish = _grouped(publish)
        publisher.publish_payload = _monitored(publish, _monitor_of_channel)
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


def _grouped(stock: Any) -> Any:
    @functools.wraps(stock)
    def publish_payload(self: Any, load: Any, *args: Any, raw_payload: Any = None) -> Any:
        if "_hotpath_groups" not in vars(self):
            self._hotpath_groups = _groups_of(self)
        if groups := self._hotpath_groups:
            # Salt measures a listener's backlog in writes, so one that is behind gets no groups.
            is_clear = _events.current and _events.current.is_clear()
            if is_clear and raw_payload and groups.can_take(load):
                return groups.add(raw_payload)
            groups.end()
        return stock(self, load, *args, raw_payload=raw_payload)

    return publish_payload


def _groups_of(channel: Any) -> Groups | None:
    # A group could exceed ``ipc_write_buffer``, for which Salt drops the listener.
    if not _events.current or any(map(channel.opts.get, ("cluster_id", "ipc_write_buffer"))):
        return None
    from saltext.hotpath._events.groups import Groups

    return Groups(channel.transport)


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
