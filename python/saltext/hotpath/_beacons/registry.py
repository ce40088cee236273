"""The registry of a minion's running beacons, which also divides each batch of events among them.

The registry outlives Salt's beacon loader, so a refresh loses no watch and no event.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import salt.payload

from saltext.hotpath._beacons.base import (
    Beacon,
    ByteBudget,
    Event,
    InvalidConfigError,
    Settings,
    merged,
)
from saltext.hotpath._beacons.delivery import MAX_BATCH_BYTES, DeliveryTracker, EventBatch
from saltext.hotpath._core import daemon, log_once
from saltext.hotpath.config import Opts


class BeaconConfig:
    """One of our beacons, as the minion's config has it in this tick."""

    def __init__(
        self, kind: type[Beacon], module: str, settings: Settings, is_enabled: bool
    ) -> None:
        self.kind = kind
        #: The name of the beacon module in Salt's loader.
        self.module = module
        self.settings = settings
        self.is_enabled = is_enabled


class RunningBeacon:
    """A beacon in the registry, with the registry's own data about it."""

    def __init__(self, beacon: Beacon, module: str) -> None:
        self.beacon = beacon
        self.module = module
        self.is_enabled = True
        #: Salt's count of ticks towards the interval. Older Salts lose it in a refresh.
        self.interval_count: int | None = None
        self.events_sent = 0

    def describe(self) -> dict[str, Any]:
        common = {
            "module": self.module,
            "enabled": self.is_enabled,
            "events_sent": self.events_sent,
        }
        return {**common, **self.beacon.describe()}


class BeaconRegistry:
    """Our beacons in one minion, by name."""

    def __init__(self, minion_id: str) -> None:
        self.minion_id = minion_id
        self.running: dict[str, RunningBeacon] = {}
        self.delivery = DeliveryTracker()
        self.ticks = 0
        #: Salt is closing its beacons only to load them again.
        self.is_refreshing = False
        self._batches = 0
        self._is_in_tick = False
        #: Beacons that left the config and keep their state, by class and name.
        self._removed: dict[tuple[type[Beacon], str], Beacon] = {}
        self._published: dict[str, Any] = {}

    @contextlib.contextmanager
    def tick(self, configured: Mapping[str, BeaconConfig], opts: Opts) -> Iterator[None]:
        """Make the running beacons match `configured`, for one tick.

        Inside the ``with`` block, Salt calls the beacons that are due.
        """
        self.ticks += 1
        for name, entry in list(self.running.items()):
            if name not in configured or type(entry.beacon) is not configured[name].kind:
                self.drop(name)
        for name, config in configured.items():
            # Salt logs an invalid config. Until it is fixed, the last valid one stays in force.
            with _logging_errors(name), contextlib.suppress(InvalidConfigError):
                self._configure(name, config, opts)
        self._is_in_tick = True
        try:
            yield
        finally:
            self._is_in_tick = False
        for name, entry in self.running.items():
            with _logging_errors(name):
                entry.beacon.end_tick()

    def _configure(self, name: str, config: BeaconConfig, opts: Opts) -> None:
        """Apply `config` to the beacon `name`, and start the beacon first if need be."""
        if name not in self.running:
            if not config.is_enabled:
                return
            config.kind.parse(config.settings)
            beacon = self._removed.pop((config.kind, name), None) or config.kind(name)
            self.running[name] = RunningBeacon(beacon, config.module)
        entry = self.running[name]
        entry.module, entry.is_enabled = config.module, config.is_enabled
        entry.beacon.configure(config.settings, opts)

    def drop(self, name: str) -> None:
        if name not in self.running:
            return
        beacon = self.running.pop(name).beacon
        if beacon.keeps_state_when_removed:
            self._removed[type(beacon), name] = beacon
        with _logging_errors(name):
            beacon.close()

    def drop_all(self) -> None:
        for name in list(self.running):
            self.drop(name)

    def collect(self) -> list[Event]:
        """Return this tick's events, ready for Salt's event bus."""
        return self.delivery.next_batch(self._fill_batch)

    def _fill_batch(self, batch_limit: int) -> EventBatch:
        """Give each beacon an equal share of the batch, and unused bytes to those that want more.

        This is max-min fair sharing.
        """
        entries = [entry for entry in self.running.values() if entry.is_enabled]
        # Rotate the order. Only the first beacon is sure to have room for a very large event.
        self._batches += 1
        first = self._batches % max(len(entries), 1)
        entries = entries[first:] + entries[:first]
        batch, size = [], 0
        while entries and size < batch_limit:
            share, wanting_more = max((batch_limit - size) // len(entries), 1), []
            for entry in entries:
                name, module = entry.beacon.name, entry.module
                overhead = _overhead(self.minion_id, name, module)
                budget = ByteBudget(share, MAX_BATCH_BYTES - size, MAX_BATCH_BYTES, overhead)
                with _logging_errors(name):
                    events, cost = entry.beacon.take(budget)
                    batch += _as_salt_events(events, self.minion_id, name, module)
                    entry.events_sent += len(events)
                    size += cost
                    wanting_more += [entry] if cost >= share else []
            entries = wanting_more
        return EventBatch(batch, size)

    def call(
        self, kind: type[Beacon], config: list[Any], opts: Opts, functions: Mapping[str, Any]
    ) -> list[Event]:
        """Implement a beacon module's ``beacon()``.

        During a tick it only marks the beacon as due, and `collect` returns the events.
        """
        settings = merged(config)
        name = settings.get("_beacon_name", kind.kind)
        if self._is_in_tick and name in self.running:
            self.running[name].beacon.on_due(functions)
            return []
        # A direct call, outside a tick. `collect` will not run and the other beacons' usage is
        # unknown, so return the events now, within a fixed share.
        if name in self.running and type(self.running[name].beacon) is not kind:
            self.drop(name)
        module = f"hotpath_{kind.kind}"
        self._configure(name, BeaconConfig(kind, module, settings, is_enabled=True), opts)
        beacon = self.running[name].beacon
        beacon.on_due(functions)
        beacon.end_tick()
        share = MAX_BATCH_BYTES // len(self.running)
        overhead = _overhead(self.minion_id, name, module)
        return beacon.take(ByteBudget(share, share, share, overhead))[0]

    def close(self, kind: type[Beacon], config: list[Any]) -> None:
        """Implement a beacon module's ``close()``.

        Salt calls that when it skips a beacon for a state run, when it refreshes its beacons, and
        when a beacon is to stop. Only the last must close the beacon.
        """
        name = merged(config).get("_beacon_name", kind.kind)
        if self._is_in_tick and name in self.running:
            self.running[name].beacon.on_skipped_for_state_run()
        elif not self.is_refreshing:
            self.drop(name)

    def publish(self, opts: Opts) -> None:
        """Write the beacons' status for ``hotpath.status``, if it has changed."""
        beacons = {str(name): entry.describe() for name, entry in self.running.items()}
        if daemon.current and beacons != self._published:
            self._published = beacons
            daemon.current.publish(daemon.beacons_record(opts), {"beacons": beacons})


_registries: dict[str, BeaconRegistry] = {}
os.register_at_fork(after_in_child=_registries.clear)


def for_minion(opts: Opts) -> BeaconRegistry:
    """Return the registry of the minion that has `opts`. One proxy process can hold many."""
    minion_id = str(opts.get("id"))
    if minion_id not in _registries:
        _registries[minion_id] = BeaconRegistry(minion_id)
    return _registries[minion_id]


@contextlib.contextmanager
def _logging_errors(name: str) -> Iterator[None]:
    """Log and suppress one beacon's exception, so that the other beacons still get their tick."""
    try:
        yield
    except Exception as error:
        log_once.error(f"The beacon {name!r} failed and will be tried again: {error!r}")


def _as_salt_events(events: list[Event], minion_id: str, name: str, module: str) -> list[Event]:
    """Wrap and tag `events` as Salt does with those that ``beacon()`` returns."""
    prefix = f"salt/beacon/{minion_id}/{name}/"
    for event in events:
        event.setdefault("id", minion_id)
    return [
        {"tag": prefix + event.pop("tag"), "data": event, "beacon_name": module} for event in events
    ]


@functools.lru_cache(maxsize=256)
def _overhead(minion_id: str, name: str, module: str) -> int:
    """Return how many bytes an event takes besides the text of its tag, path and change."""
    (empty,) = _as_salt_events([{"tag": "", "path": "", "change": ""}], minion_id, name, module)
    # A long string's msgpack header is two bytes longer, for both the tag and the path.
    return len(salt.payload.dumps(empty)) + 2 * 2
