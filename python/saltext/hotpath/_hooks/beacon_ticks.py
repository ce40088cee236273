"""``salt.beacons.Beacon``: gives our beacons every tick, and tells them why Salt closes them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require

if TYPE_CHECKING:
    from saltext.hotpath._beacons.roster import Roster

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
        if not modules and existing_roster(self.opts) is None:
            return stock_process(self, config, grains)
        return _tick(self, config, modules, lambda meant: stock_process(self, meant, grains))

    module.Beacon.process = process
    module.Beacon.add_beacon = _applying_at_once(module.Beacon.add_beacon)
    module.Beacon.modify_beacon = _applying_at_once(module.Beacon.modify_beacon)


def existing_roster(opts: Any) -> Roster | None:
    """Return the minion's roster, without importing any of it where no beacon is ours."""
    module = sys.modules.get("saltext.hotpath._beacons.roster")
    return module.of(opts) if module else None


def _applying_at_once(stock: Any) -> Any:
    """The job that changes a beacon returns before the next tick, and its caller goes on."""

    @functools.wraps(stock)
    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        config, pillar = self.opts["beacons"], self.opts.get("pillar") or {}
        is_hidden = "beacons" in pillar or "beacons" in (pillar.get("master") or {})
        modules = {} if is_hidden else modules_to_serve(config, self.opts)
        if modules and parts.can_run("beacons", self.opts):
            _tick(self, config, modules, lambda _: None)
        return result

    return change


def _wrap_refresh(beacon_class: Any) -> None:
    stock = require(beacon_class, "close_beacons", "self")

    @functools.wraps(stock)
    def close_beacons(self: Any) -> Any:
        roster = existing_roster(self.opts)
        if roster is None:
            return stock(self)
        roster.is_refreshing = True
        try:
            return stock(self)
        finally:
            roster.is_refreshing = False

    beacon_class.close_beacons = close_beacons


def modules_to_serve(config: Any, opts: Any) -> dict[str, str]:
    """Return the module of each beacon that may be ours."""
    modules = {}
    for name, items in config.items() if isinstance(config, Mapping) else ():
        if not isinstance(items, list):
            continue
        chosen = [it["beacon_module"] for it in items if _chooses_module(it)]
        module = str(chosen[-1] if chosen else name)
        if module in _STOCK_NAMES or (
            module in _STOCK_NAMES.values() and parts.is_on("beacons", opts)
        ):
            modules[name] = module
    return modules


def _chooses_module(item: object) -> bool:
    return isinstance(item, Mapping) and bool(item.get("beacon_module"))


def _with_stock_modules(config: Any, modules: dict[str, str]) -> dict[str, Any]:
    stock = {
        name: [*config[name], {"beacon_module": _STOCK_NAMES[it]}] for name, it in modules.items()
    }
    return {**config, **stock}


def _tick(beacons: Any, config: Any, modules: dict[str, str], run_stock: Any) -> Any:
    from saltext.hotpath._beacons import roster as rosters
    from saltext.hotpath._beacons.base import merged
    from saltext.hotpath._beacons.quoting import as_meant

    kinds = {}
    for name, module in modules.items():
        function = beacons.beacons.get(f"{module}.beacon")
        # An operator's own module of that name has no such class.
        if kind := function and function.__globals__.get("HotpathBeacon"):
            kinds[name] = kind
    config = as_meant(config, kinds)
    wanted = {}
    for name, kind in kinds.items():
        settings = merged(config[name])
        is_enabled = bool(config.get("enabled", True) and settings.get("enabled", True))
        wanted[name] = rosters.Wanted(kind, modules[name], settings, is_enabled)

    roster = rosters.of(beacons.opts)
    with roster.tick(wanted, beacons.opts):
        for name, member in roster.members.items():
            if member.interval_count is not None:
                beacons.interval_map.setdefault(name, member.interval_count)
        others = run_stock(config)
        for name, member in roster.members.items():
            member.interval_count = beacons.interval_map.get(name)
    # Salt answers None while all beacons are disabled.
    return None if others is None else [*others, *roster.collect()]
