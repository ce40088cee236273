"""Follows a minion's connections to its masters, for the sake of its beacons.

With several masters, Salt makes a minion object for each. They are *siblings*. One of them, the
*leader*, runs the beacons and fires each batch on the minion's own bus. Every connected sibling
reads it there and sends it to its master.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Awaitable
from typing import Any

from saltext.hotpath._beacons import registry
from saltext.hotpath._beacons.delivery import DeliveryTracker, EventBatch
from saltext.hotpath.config import Opts

#: The minion objects that run beacons or could, and whether each has signed in to its master.
Siblings = dict[Any, bool]


def elect_leader(minion: Any, siblings: Siblings) -> None:
    """Decide who runs the beacons, now that `minion` has signed in.

    Salt's choice is the first master's minion, even if that master never answers. Another stands in
    until it does, so that the first master's pillar still decides once there is one.
    """
    leaders = [other for other in siblings if other is not minion and other.beacons_leader]
    is_first = minion.opts.get("beacons_leader", True)
    if not is_first and any(siblings[leader] for leader in leaders):
        return
    minion.beacons_leader = True
    # With `beacons_before_connect`, newer Salts stop the ticks for good when a sign-in fails.
    if (ticks := minion.periodic_callbacks.get("beacons")) and not ticks.is_running():
        minion.remove_periodic_callback("beacons")
    for leader in leaders:
        leader.beacons_leader = False
        leader.remove_periodic_callback("beacons")
        # `beacons.add` and its kin have changed only the leader's options.
        minion.opts["beacons"] = leader.opts["beacons"]


def track_delivery(
    siblings: Siblings, expected: int, opts: Opts, delivery: DeliveryTracker
) -> None:
    """Tell `delivery` whether a master is connected, and hook each new request channel.

    `expected` is how many siblings there are once each has signed in.
    """
    if _has_reactor(opts) or opts.get("master_type") == "disable":
        delivery.stop_tracking()
        return
    # Until a minion has signed in, Salt does not show it the events on the bus.
    is_connected = any(minion.connected for minion, signed_in in siblings.items() if signed_in)
    if is_connected or opts.get("file_client") != "local" or opts.get("use_master_when_local"):
        # A deltaproxy sends all its minions' events through one channel, which may have no hook.
        delivery.expect_master(sees_sends=opts.get("metaproxy") != "deltaproxy")
    delivery.set_connected(is_connected, has_all_masters=sum(siblings.values()) >= expected)
    for minion in siblings:
        channel = getattr(minion, "req_channel", None)
        if channel is not None and "send" not in vars(channel):
            delivery.on_new_channel(id(minion))
            channel.send = functools.partial(_tracked_send, id(minion), channel.send)


def _has_reactor(opts: Opts) -> bool:
    """Return whether the minion itself needs the events, even while no master takes them."""
    engines = opts.get("engines") or ()
    names = (name for item in engines for name in (item if isinstance(item, dict) else [item]))
    return bool(opts.get("reactor")) or "reactor" in names


def _tracked_send(sender: int, stock_send: Any, load: Any, *args: Any, **kwargs: Any) -> Any:
    sending = stock_send(load, *args, **kwargs)
    for beacons in registry.existing():
        if batch := beacons.delivery.on_send(load, sender):
            return _with_ack(beacons.delivery, batch, sender, sending)
    return sending


def _with_ack(delivery: DeliveryTracker, batch: EventBatch, sender: int, sending: Any) -> Any:
    """Return `sending`, a future or a coroutine, so that its outcome reaches `delivery`."""
    on_ack = functools.partial(delivery.on_ack, batch, sender)
    if inspect.iscoroutine(sending):
        return _await_ack(on_ack, sending)
    sending.add_done_callback(
        lambda sent: on_ack(is_delivered=not (sent.cancelled() or sent.exception()))
    )
    return sending


async def _await_ack(on_ack: functools.partial[None], sending: Awaitable[Any]) -> Any:
    is_delivered = False
    try:
        reply = await sending
        is_delivered = True
        return reply
    finally:
        on_ack(is_delivered=is_delivered)
