"""``salt.minion``: tells the beacon registry what only the minion knows.

That is which beacons the config and the pillar have now, and whether events reach the master.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Awaitable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath._hooks._shape import require
from saltext.hotpath._hooks.beacon_ticks import existing_registry, modules_to_serve

if TYPE_CHECKING:
    from saltext.hotpath._beacons.delivery import DeliveryTracker, EventBatch

#: With several masters there is a minion object for each, and each sends every event.
_minions: weakref.WeakSet[Any] = weakref.WeakSet()


def wrap(module: ModuleType) -> None:
    stock_setup = require(module.Minion, "setup_beacons", "self", "before_connect")
    stock_process = require(module.MinionBase, "process_beacons", "self", "functions")

    @functools.wraps(stock_setup)
    def setup_beacons(self: Any, *args: Any, **kwargs: Any) -> Any:
        _minions.add(self)
        return stock_setup(self, *args, **kwargs)

    @functools.wraps(stock_process)
    def process_beacons(self: Any, functions: Any) -> Any:
        registry = existing_registry(self.opts)
        ticks_before = registry.ticks if registry else 0
        if registry:
            _track_delivery(self, registry.delivery)
        pillar = self.opts.get("pillar")
        beacons = pillar.get("beacons") if pillar else None
        if (registry and registry.running) or modules_to_serve(beacons, self.opts):
            _update_loader_pillar(functions, pillar)
        events = stock_process(self, functions)
        registry = existing_registry(self.opts)
        if registry:
            # Salt skips the tick if the config has no beacons, so the last one is dropped here.
            if registry.ticks == ticks_before:
                registry.drop_all()
            _track_delivery(self, registry.delivery)
            registry.publish(self.opts)
        return events

    module.Minion.setup_beacons = setup_beacons
    module.MinionBase.process_beacons = process_beacons


def _update_loader_pillar(functions: Any, pillar: Any) -> None:
    """Give `functions` the current pillar. Older Salts read beacons from the previous one."""
    if pillar is not None and hasattr(functions, "pack"):
        functions.pack["__pillar__"] = pillar


def _track_delivery(minion: Any, delivery: DeliveryTracker) -> None:
    """Tell `delivery` whether the minion is connected, and hook each new request channel."""
    # A minion's own reactor needs the events even while no master takes them.
    if minion not in _minions or minion.opts.get("reactor"):
        return
    siblings = [other for other in _minions if other.opts["id"] == minion.opts["id"]]
    delivery.set_connected(any(other.connected for other in siblings))
    channel = getattr(minion, "req_channel", None)
    if len(siblings) > 1:
        delivery.stop_tracking()
    elif channel is not None and "send" not in vars(channel):
        delivery.fail_in_flight()
        channel.send = functools.partial(_tracked_send, delivery, channel.send)


def _tracked_send(
    delivery: DeliveryTracker, stock_send: Any, load: Any, *args: Any, **kwargs: Any
) -> Any:
    sending = stock_send(load, *args, **kwargs)
    batch = delivery.on_send(load)
    if batch is None:
        return sending
    if inspect.iscoroutine(sending):
        return _await_ack(delivery, batch, sending)
    sending.add_done_callback(
        lambda sent: delivery.on_ack(batch, is_delivered=not (sent.cancelled() or sent.exception()))
    )
    return sending


async def _await_ack(delivery: DeliveryTracker, batch: EventBatch, sending: Awaitable[Any]) -> Any:
    is_delivered = False
    try:
        reply = await sending
        is_delivered = True
        return reply
    finally:
        delivery.on_ack(batch, is_delivered=is_delivered)
