"""``salt.beacons.Beacon``: makes ``beacons.*`` jobs apply at once, and to the pillar's beacons."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._hooks._shape import require
from saltext.hotpath._hooks.beacon_ticks import is_supervised, tick, using_functions


def wrap(module: ModuleType) -> None:
    beacon = module.Beacon
    wrappers: dict[str, tuple[Any, ...]] = {
        "add_beacon": (_applied_at_once, "name", "beacon_data"),
        "modify_beacon": (_applied_at_once, "name", "beacon_data"),
        "delete_beacon": (_closed_by_supervisor, "name"),
        "reset": (_clearing_switches,),
        "enable_beacons": (functools.partial(_switching_all, is_enabled=True),),
        "disable_beacons": (functools.partial(_switching_all, is_enabled=False),),
        "enable_beacon": (functools.partial(_switching_one, is_enabled=True), "name"),
        "disable_beacon": (functools.partial(_switching_one, is_enabled=False), "name"),
        "_get_beacons": (_as_they_run, "include_opts", "include_pillar"),
    }
    for name, (wrapper, *parameters) in wrappers.items():
        stock = require(beacon, name, "self", *parameters)
        setattr(beacon, name, functools.wraps(stock)(wrapper(stock)))


def _chosen(opts: Any) -> Any:
    """Return the beacons that Salt passes to a tick, or None if they are left to Salt."""
    pillar = opts.get("pillar") or {}
    places = (opts, pillar, pillar.get("master"))
    configs = [place.get("beacons") or {} for place in places if isinstance(place, dict)]
    if not any(is_supervised(config, opts) for config in configs):
        return None
    from saltext.hotpath._beacons import sources

    in_pillar = sources.in_pillar(pillar)
    return opts["beacons"] if in_pillar is None else in_pillar


def apply_config(beacons: Any) -> None:
    """Start and close beacons to match the config of Salt's `Beacon` object, and run none."""
    if (config := _chosen(beacons.opts)) is not None:
        tick(beacons, config, None)


def _switches(opts: Any) -> Any:
    from saltext.hotpath._beacons import supervisor

    return supervisor.for_minion(opts).switches


def _applied_at_once(stock: Any) -> Any:
    """The job returns before the next tick, and its caller may go on to change watched files."""

    def change(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(self, *args, **kwargs)
        apply_config(self)
        return result

    return change


def _closed_by_supervisor(stock: Any) -> Any:
    """Salt would call ``close()`` of its own copy of the module, which has never run."""

    def delete_beacon(self: Any, name: Any) -> Any:
        with using_functions(self, {} if parts.is_on("beacons", self.opts) else self.beacons):
            return stock(self, name)

    return _applied_at_once(delete_beacon)


def _clearing_switches(stock: Any) -> Any:
    def reset(self: Any) -> Any:
        if _chosen(self.opts) is not None:
            _switches(self.opts).clear()
        return stock(self)

    return reset


def _switching_all(stock: Any, *, is_enabled: bool) -> Any:
    def switch(self: Any) -> Any:
        if _chosen(self.opts) is not None:
            _switches(self.opts).set("enabled", is_enabled)
        return stock(self)

    return switch


def _switching_one(stock: Any, *, is_enabled: bool) -> Any:
    """Salt refuses to switch a beacon of the pillar, also for ``run_once``."""

    def switch(self: Any, name: Any) -> Any:
        if _chosen(self.opts) is None or name not in self._get_beacons(include_opts=False):
            return stock(self, name)
        import salt.utils.event

        _switches(self.opts).set(name, is_enabled)
        # The job waits for this event, and looks for the setting in it.
        reply = {"complete": True, "comment": "", "beacons": {name: [{"enabled": is_enabled}]}}
        tag = f"/salt/minion/minion_beacon_{'enabled' if is_enabled else 'disabled'}_complete"
        with salt.utils.event.get_event("minion", opts=self.opts, listen=False) as bus:
            bus.fire_event(reply, tag=tag)
        return True

    return switch


def _as_they_run(stock: Any) -> Any:
    """Make ``beacons.list`` show the switches, and when merging, the beacon that wins a name."""

    def _get_beacons(self: Any, include_opts: Any = True, include_pillar: Any = True) -> Any:
        beacons = stock(self, include_opts, include_pillar)
        if not include_pillar or _chosen(self.opts) is None:
            return beacons
        from saltext.hotpath._beacons import sources

        if sources.is_merging(self.opts):
            beacons.update(stock(self, False, True))
        return dict(_switches(self.opts).applied(beacons, self.opts))

    return _get_beacons
