"""``salt.beacons.Beacon``: hands each tick to the supervisor, and keeps a refresh from closing."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from saltext.hotpath import config as settings
from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require

if TYPE_CHECKING:
    from saltext.hotpath._beacons.configured import Process
    from saltext.hotpath._beacons.registry import BeaconRegistry

#: Each of our beacon modules, and the stock one that it replaces. The registry keeps no others.
_STOCK_NAMES = {"hotpath_inotify": "inotify", "hotpath_service": "service"}


def wrap(module: ModuleType) -> None:
    stock_process = require(module.Beacon, "process", "self", "config", "grains")
    if hasattr(module.Beacon, "close_beacons"):
        _wrap_refresh(module.Beacon)

    @functools.wraps(stock_process)
    def process(self: Any, config: Any, grains: Any) -> Any:
        def process_with(functions: Any, beacons: Any) -> Any:
            with using_functions(self, functions):
                return stock_process(self, beacons, grains)

        if is_supervised(config, self.opts):
            return tick(self, config, process_with)
        return stock_process(self, _with_stock_modules(config, self.opts), grains)

    module.Beacon.process = process


def existing_registry(opts: Any) -> BeaconRegistry | None:
    """Return the minion's registry, or None if it has none. Never import its module."""
    module = sys.modules.get("saltext.hotpath._beacons.registry")
    return module.find(opts) if module else None


def is_supervised(config: Any, opts: Any) -> bool:
    """Return whether the supervisor runs the beacons of a minion for which Salt chose `config`."""
    supervisors = sys.modules.get("saltext.hotpath._beacons.supervisor")
    if supervisors and supervisors.exists(opts):
        return True
    if parts.is_on("beacons", opts):
        # Until there is work, nothing more is loaded.
        return bool(config or settings.MERGE_BEACONS.read(opts) or existing_registry(opts))
    return bool(modules_to_serve(config, opts)) and parts.can_run("beacons", opts)


@contextlib.contextmanager
def using_functions(beacons: Any, functions: Any) -> Iterator[None]:
    """Make Salt's `Beacon` object look up `functions` in place of its loader."""
    loader, beacons.beacons = beacons.beacons, functions
    try:
        yield
    finally:
        beacons.beacons = loader


def _wrap_refresh(beacon_class: Any) -> None:
    """Keep a refresh from closing our beacons, and with the part on, any beacon."""
    stock = require(beacon_class, "close_beacons", "self")

    @functools.wraps(stock)
    def close_beacons(self: Any) -> Any:
        if parts.is_on("beacons", self.opts):
            return None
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
    names = {*_STOCK_NAMES, *(_STOCK_NAMES.values() if parts.is_on("beacons", opts) else ())}
    modules = {}
    for name, items in config.items() if isinstance(config, Mapping) else ():
        if isinstance(items, list):
            chosen = [item["beacon_module"] for item in items if _chooses_module(item)]
            modules[name] = str(chosen[-1] if chosen else name)
    return {name: module for name, module in modules.items() if module in names}


def _chooses_module(item: object) -> bool:
    return isinstance(item, dict) and bool(item.get("beacon_module"))


def _with_stock_modules(config: Any, opts: Any) -> Any:
    """Return `config` with the stock module for each of our beacons, for when we stand down."""
    stock = {
        name: [*config[name], {"beacon_module": _STOCK_NAMES[module]}]
        for name, module in modules_to_serve(config, opts).items()
    }
    return {**config, **stock} if stock else config


def tick(beacons: Any, config: Any, process: Process | None) -> Any:
    """Run one tick of the supervisor for Salt's `Beacon` object, and return the events."""
    from saltext.hotpath._beacons import registry, sources, supervisor

    opts, loader = beacons.opts, beacons.beacons
    minion = supervisor.for_minion(opts)
    config = sources.to_run(minion.pillar_beacons.kept(config, opts), opts)
    if not parts.can_run("beacons", opts):
        config = _with_stock_modules(config, opts)
    modules = modules_to_serve(config, opts)
    classes = {module: _our_class(loader, module) for module in set(modules.values())}
    kinds = {name: kind for name, module in modules.items() if (kind := classes[module])}
    beacons.interval_map = minion.interval_map
    with registry.for_minion(opts).busy():
        return minion.tick(config, kinds, loader, opts, process)


def _our_class(loader: Any, module: str) -> Any:
    """Return our class for `module`, or None if the operator has a module of that name."""
    function = loader.get(f"{module}.beacon")
    return function and function.__globals__.get("HotpathBeacon")
