"""``salt.minion``: tells the beacon registry what only the minion knows.

That is which beacons the config and the pillar have now, whether events reach a master, and when
the minion stops.
"""

from __future__ import annotations

import functools
import os
import sys
import weakref
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require
from saltext.hotpath._hooks.beacon_jobs import apply_config
from saltext.hotpath._hooks.beacon_ticks import existing_registry, modules_to_serve

if TYPE_CHECKING:
    from saltext.hotpath._beacons.registry import BeaconRegistry

#: By minion id, its minion objects (one for each master) and whether each has signed in.
_siblings: dict[str, weakref.WeakKeyDictionary[Any, bool]] = {}
#: By minion id, how many masters it connects to at once.
_master_counts: dict[str, int] = {}


def wrap(module: ModuleType) -> None:
    stock_setup = require(module.Minion, "setup_beacons", "self", "before_connect")
    stock_process = require(module.MinionBase, "process_beacons", "self", "functions")
    stock_tune_in = require(module.MinionManager, "tune_in", "self")
    require(module.Minion, "remove_periodic_callback", "self", "name")
    salt_lingers = hasattr(module.MinionManager, "stop_async")

    @functools.wraps(stock_setup)
    def setup_beacons(self: Any, before_connect: bool = False) -> Any:
        siblings = _siblings.setdefault(str(self.opts["id"]), weakref.WeakKeyDictionary())
        siblings[self] = not before_connect
        if not before_connect and parts.is_on("beacons", self.opts):
            from saltext.hotpath._beacons import masters

            masters.elect_leader(self, dict(siblings))
        result = stock_setup(self, before_connect)
        if not before_connect and self.beacons_leader:
            # The first tick is a second away, and by then jobs may have changed watched files.
            self.io_loop.call_later(0, start_beacons, self)
        return result

    def start_beacons(minion: Any) -> None:
        apply_config(minion.beacons)
        if registry := existing_registry(minion.opts):
            _attach(minion, registry, salt_lingers=salt_lingers)

    @functools.wraps(stock_process)
    def process_beacons(self: Any, functions: Any) -> Any:
        is_on = parts.is_on("beacons", self.opts)
        registry = existing_registry(self.opts) or (_restored(self.opts) if is_on else None)
        ticks_before = registry.ticks if registry else 0
        if registry:
            _attach(self, registry, salt_lingers=salt_lingers)
        pillar = self.opts.get("pillar")
        beacons = pillar.get("beacons") if pillar else None
        if is_on or (registry and registry.running) or modules_to_serve(beacons, self.opts):
            _update_loader_pillar(functions, pillar)
        events = stock_process(self, functions)
        registry = existing_registry(self.opts)
        if (registry.ticks == ticks_before) if registry else is_on:
            # Salt skips the tick if the config has no beacons. But the last beacon must be dropped,
            # and its events, or those from before a restart, may still wait.
            events = [*(events or ()), *(self.beacons.process({}, self.opts["grains"]) or ())]
        if registry := existing_registry(self.opts):
            _attach(self, registry, salt_lingers=salt_lingers)
            registry.publish(self.opts)
        return events

    @functools.wraps(stock_tune_in)
    def tune_in(self: Any) -> Any:
        masters, kind = self.opts["master"], self.opts["master_type"]
        if isinstance(masters, list) and kind not in ("failover", "distributed"):
            _master_counts[str(self.opts["id"])] = len(masters)
        try:
            return stock_tune_in(self)
        finally:
            if registries := sys.modules.get("saltext.hotpath._beacons.registry"):
                registries.stop_all()

    module.Minion.setup_beacons = setup_beacons
    module.MinionBase.process_beacons = process_beacons
    module.MinionManager.tune_in = tune_in


def _restored(opts: Any) -> BeaconRegistry | None:
    """Start the registry if there is a journal. Its beacons may have left the config."""
    from saltext.hotpath._beacons import journal

    if not os.path.isdir(journal.folder(opts)):
        return None
    from saltext.hotpath._beacons import registry

    return registry.for_minion(opts)


def _update_loader_pillar(functions: Any, pillar: Any) -> None:
    """Give `functions` the current pillar. Older Salts read beacons from the previous one."""
    if pillar is not None and hasattr(functions, "pack"):
        functions.pack["__pillar__"] = pillar


def _attach(minion: Any, registry: BeaconRegistry, *, salt_lingers: bool) -> None:
    """Bring `registry` up to date with the minion that runs its ticks."""
    from saltext.hotpath._beacons import masters, shutdown

    siblings = dict(_siblings.get(registry.minion_id, {}))
    if minion in siblings:
        expected = _master_counts.get(registry.minion_id, 1)
        masters.track_delivery(siblings, expected, minion.opts, registry.delivery)
        shutdown.wrap_signal_handlers(salt_lingers=salt_lingers)
