"""``salt.beacons.Beacon``: runs our beacons in every tick, and tells them why Salt closes them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require

if TYPE_CHECKING:
    from saltext.hotpath._beacons.registry import BeaconRegistry

#: Each of our beacon modules, and the stock one that it replaces. The registry keeps no others.
_STOCK_NAMES = {"hotpath_inotify": "inotify", "hotpath_service": "service"}


def wrap(module: ModuleType) -> None:
    stock_process = require(module.Beacon, "process", "self", "config", "grains")
    for name in ("add_beacon", "modify_beacon"):
        require(module.Beacon, name, "self", "name", "beacon_data")
    if hasattr(module.Beacon, "close_beacons"):
        _wrap_refresh(module.Beacon)

    @functools.wraps(stock_process)
    def process(self: Any, config: Any, grains: Any) -> Any:
        modules = modules_to_serve(config, self.opts)
        if modules and not parts.can_run("beacons", self.opts):
            config, modules = _with_stock_modules(config, modules), {}
        if not modules and existing_registry(self.opts) is None:
            return stock_process(self, config, grains)
        return _tick(self, config, modules, lambda new: stock_process(self, new, grains))

    module.Beacon.process = process
    module.Beacon.add_beacon = _applied_at_once(module.Beacon.add_beacon)
    module.Beacon.modify_beacon = _applied_at_once(module.Beacon.modify_beacon)


def existing_registry(opts: Any) -> BeaconRegistry | None:
    """Return the minion's registry, or None if that module is not loaded. Never import it."""
    module = sys.modules.get("saltext.hotpath._beacons.registry")
    return module.for_minion(opts) if module else None


def _applied_at_once(stock: Any) -> Any:
    """Wrap a method that changes a beacon, so that the change applies before it returns.

    The job that changes a beacon returns before the next tick, and its caller may go on to change
    the watched files.
    """

    @functools.wraps(stock)
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        config, pillar = self.opts["beacons"], self.opts.get("pillar") or {}
        is_overridden = "beacons" in pillar or "beacons" in (pillar.get("master") or {})
        modules = {} if is_overridden else modules_to_serve(config, self.opts)
        if modules and parts.can_run("beacons", self.opts):
            _tick(self, config, modules, lambda _: None)
        return result

    return change


def _wrap_refresh(beacon_class: Any) -> None:
    """Mark the ``close()`` calls of a refresh, so that the registry ignores them."""
    stock = require(beacon_class, "close_beacons", "self")

    @functools.wraps(stock)
    def close_beacons(self: Any) -> Any:
        registry = existing_registry(self.opts)
        if registry is None:
            return stock(self)
        registry.is_refreshing = True
        try:
            return stock(self)
        finally:
            registry.is_refreshing = False

    beacon_class.close_beacons = close_beacons


def modules_to_serve(config: Any, opts: Any) -> dict[str, str]:
    """Return the module name of each beacon in `config` that may be ours."""
    modules = {}
    for name, items in config.items() if isinstance(config, Mapping) else ():
        if not isinstance(items, list):
            continue
        chosen = [item["beacon_module"] for item in items if _chooses_module(item)]
        module = str(chosen[-1] if chosen else name)
        if module in _STOCK_NAMES or (
            module in _STOCK_NAMES.values() and parts.is_on("beacons", opts)
        ):
            modules[name] = module
    return modules


def _chooses_module(item: object) -> bool:
    return isinstance(item, Mapping) and bool(item.get("beacon_module"))


def _with_stock_modules(config: Any, modules: dict[str, str]) -> dict[str, Any]:
    """Return `config` with the stock module for each of our beacons, for when we stand down."""
    stock = {
        name: [*config[name], {"beacon_module": _STOCK_NAMES[module]}]
        for name, module in modules.items()
    }
    return {**config, **stock}


def _tick(beacons: Any, config: Any, modules: dict[str, str], run_stock: Any) -> Any:
    """Run one tick of the registry around `run_stock`, and return all beacons' events."""
    from saltext.hotpath._beacons import registry as registries
    from saltext.hotpath._beacons.base import merged
    from saltext.hotpath._beacons.common_settings import normalized

    kinds = {}
    for name, module in modules.items():
        function = beacons.beacons.get(f"{module}.beacon")
        # An operator's own module of the same name has no `HotpathBeacon`, and is left to Salt.
        if kind := function and function.__globals__.get("HotpathBeacon"):
            kinds[name] = kind
    config = normalized(config, kinds)
    configured = {}
    for name, kind in kinds.items():
        settings = merged(config[name])
        is_enabled = bool(config.get("enabled", True) and settings.get("enabled", True))
        configured[name] = registries.BeaconConfig(kind, modules[name], settings, is_enabled)

    registry = registries.for_minion(beacons.opts)
    with registry.tick(configured, beacons.opts):
        for name, entry in registry.running.items():
            if entry.interval_count is not None:
                beacons.interval_map.setdefault(name, entry.interval_count)
        others = run_stock(config)
        for name, entry in registry.running.items():
            entry.interval_count = beacons.interval_map.get(name)
    # Salt returns None while all beacons are disabled.
    return None if others is None else [*others, *registry.collect()]
