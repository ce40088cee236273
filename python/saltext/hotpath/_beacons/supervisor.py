"""Starts, runs and closes every beacon of a minion: ours, Salt's and the operator's own.

Salt runs all beacons in one pass, which one exception ends, and forgets them at each refresh. The
supervisor outlives a refresh, and has Salt make one pass for each beacon.
"""

from __future__ import annotations

import gc
import math
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from saltext.hotpath._beacons import registry as registries
from saltext.hotpath._beacons import sources
from saltext.hotpath._beacons.base import Beacon, Event
from saltext.hotpath._beacons.configured import ConfiguredBeacon, OurBeacon, Process
from saltext.hotpath._core import daemon, parts
from saltext.hotpath.config import Opts

if TYPE_CHECKING:
    from saltext.hotpath._beacons.hosted import HostedBeacon


class Supervisor:
    """The configured beacons of one minion, by name."""

    def __init__(self) -> None:
        self.pillar_beacons = sources.PillarBeacons()
        self.switches = sources.Switches()
        #: Salt's count of ticks towards each beacon's interval.
        self.interval_map: dict[Any, float] = {}
        self._beacons: dict[Any, ConfiguredBeacon] = {}
        #: Those of `_beacons` that run in a private module.
        self._hosted: dict[Any, HostedBeacon] = {}
        self._loader: Any = None
        self._published: dict[str, Any] = {}

    def tick(
        self,
        config: Mapping[Any, Any],
        kinds: Mapping[Any, type[Beacon]],
        loader: Any,
        opts: Opts,
        process: Process | None,
    ) -> list[Event] | None:
        """Apply `config`, and run the due beacons. `kinds` has the class of each that is ours.

        With no `process`, only start them. Return None, as Salt does, if all beacons are disabled.
        """
        registry = registries.for_minion(opts)
        if self.close_all not in registry.on_stop:
            registry.on_stop.append(self.close_all)
        config = self.switches.applied(config, opts)
        are_enabled = bool(config.get(sources.ALL, True))
        self._apply(config, kinds, loader, opts)
        ours = {}
        for name, kind in kinds.items():
            beacon = self._beacons[name]
            is_enabled = are_enabled and beacon.is_enabled
            ours[name] = registries.BeaconConfig(kind, beacon.module, beacon.settings, is_enabled)
        events = []
        with registry.tick(ours, opts):
            for name, hosted in self._hosted.items():
                hosted.has_room = not hosted.reader or registry.has_room(name)
            for beacon in self._beacons.values():
                if are_enabled and beacon.is_enabled:
                    events += beacon.poll(process or (lambda *_: None))
        if process is None:
            return None
        readers = {name: hosted.reader for name, hosted in self._hosted.items() if hosted.reader}
        for name, reader in readers.items():
            registry.journal.remember(_position_key(name), reader.stored())
            if reader.is_behind:
                self.interval_map[name] = math.inf
        self._publish(opts, are_enabled=are_enabled)
        return registry.collect(events, paced=readers) if are_enabled else None

    def _apply(
        self, config: Mapping[Any, Any], kinds: Mapping[Any, object], loader: Any, opts: Opts
    ) -> None:
        """Close each beacon that is gone or must start afresh, and then add the new ones."""
        is_refreshed, self._loader = loader is not self._loader, loader
        journal = registries.for_minion(opts).journal
        loaded = {name for name, hosted in self._hosted.items() if hosted.code.functions}
        for name in list(self._beacons):
            if name not in config:
                if name in self._hosted:
                    journal.remember(_position_key(name), None)
                self._close(name)
            elif not self._update(name, config[name], name in kinds, is_refreshed):
                self._close(name)
        if loaded - self._hosted.keys():
            # A module's globals are a cycle, so only this closes the files that they refer to.
            gc.collect()
        is_hosting = parts.is_on("beacons", opts)
        for name, written in config.items():
            if name in self._beacons or name == sources.ALL:
                continue
            if name in kinds:
                self._beacons[name] = OurBeacon(name, written, loader)
            elif is_hosting:
                from saltext.hotpath._beacons.hosted import HostedBeacon

                hosted = HostedBeacon(name, written, loader, journal.recall(_position_key(name)))
                self._beacons[name] = self._hosted[name] = hosted
            else:
                self._beacons[name] = ConfiguredBeacon(name, written, loader)

    def _update(self, name: Any, written: Any, is_ours: bool, is_refreshed: bool) -> bool:
        """Give a beacon its config and the loader. Return False if it must start afresh instead."""
        beacon, hosted = self._beacons[name], self._hosted.get(name)
        if is_ours != isinstance(beacon, OurBeacon):
            return False
        if written != beacon.written:
            if hosted and not hosted.is_only_switched(written):
                return False
            beacon.read(written)
        if is_refreshed:
            if hosted and hosted.code.is_outdated(self._loader):
                return False
            beacon.refresh(self._loader)
        return True

    def _close(self, name: Any) -> None:
        self._hosted.pop(name, None)
        self.interval_map.pop(name, None)
        self._beacons.pop(name).close()

    def close_all(self) -> None:
        """Close the beacons of a minion that stops. Their stored positions stay."""
        for name in list(self._beacons):
            self._close(name)

    def _publish(self, opts: Opts, *, are_enabled: bool) -> None:
        listed = {str(name): b.describe() for name, b in self._beacons.items() if b.is_listed}
        for entry in () if are_enabled else listed.values():
            entry["enabled"] = False
        if daemon.current and listed != self._published:
            self._published = listed
            daemon.current.publish(daemon.beacon_health_record(opts), {"beacons": listed})


def _position_key(name: object) -> str:
    return f"position/{name}"


#: By process too: a forked job must neither run nor finalize what its parent's beacons hold.
_supervisors: dict[tuple[int, str], Supervisor] = {}


def for_minion(opts: Opts) -> Supervisor:
    """Return the supervisor of the minion that has `opts`."""
    key = _key(opts)
    if key not in _supervisors:
        _supervisors[key] = Supervisor()
    return _supervisors[key]


def exists(opts: Opts) -> bool:
    return _key(opts) in _supervisors


def _key(opts: Opts) -> tuple[int, str]:
    return os.getpid(), str(opts.get("id"))
