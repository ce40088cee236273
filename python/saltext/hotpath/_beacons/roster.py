"""The beacons of ours that a minion runs, and how they share each tick."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import salt.payload

from saltext.hotpath._beacons.base import (
    Beacon,
    Budget,
    Event,
    InvalidConfigError,
    Settings,
    merged,
)
from saltext.hotpath._beacons.uplink import MOST_BYTES, Batch, Uplink
from saltext.hotpath._core import daemon, log_once
from saltext.hotpath.config import Opts


class Wanted:
    """A beacon of ours in the minion's config."""

    def __init__(
        self, kind: type[Beacon], module: str, settings: Settings, is_enabled: bool
    ) -> None:
        self.kind = kind
        #: The name under which Salt loads it.
        self.module = module
        self.settings = settings
        self.is_enabled = is_enabled


class Member:
    def __init__(self, beacon: Beacon, module: str) -> None:
        self.beacon = beacon
        self.module = module
        self.is_enabled = True
        #: Salt's count of ticks towards the interval, which older versions lose in a refresh.
        self.interval_count: int | None = None

    events_sent: int = 0

    def describe(self) -> dict[str, Any]:
        own = {"module": self.module, "enabled": self.is_enabled, "events_sent": self.events_sent}
        return {**own, **self.beacon.describe()}


class Roster:
    def __init__(self, minion_id: str) -> None:
        self.minion_id = minion_id
        self.members: dict[str, Member] = {}
        self.uplink = Uplink()
        self.ticks = 0
        self.is_refreshing = False
        self._batches = 0
        self._is_in_tick = False
        self._retired: dict[tuple[type[Beacon], str], Beacon] = {}
        self._published: dict[str, Any] = {}

    @contextlib.contextmanager
    def tick(self, wanted: Mapping[str, Wanted], opts: Opts) -> Iterator[None]:
        """Run just the `wanted` beacons. Inside, Salt calls those that are due."""
        self.ticks += 1
        for name, member in list(self.members.items()):
            if name not in wanted or type(member.beacon) is not wanted[name].kind:
                self.drop(name)
        for name, want in wanted.items():
            # Salt logs an invalid config. Until it is mended, the last good one keeps watch.
            with _contained(name), contextlib.suppress(InvalidConfigError):
                self._enrol(name, want, opts)
        self._is_in_tick = True
        try:
            yield
        finally:
            self._is_in_tick = False
        for name, member in self.members.items():
            with _contained(name):
                member.beacon.catch_up()

    def _enrol(self, name: str, want: Wanted, opts: Opts) -> None:
        if name not in self.members:
            if not want.is_enabled:
                return
            want.kind.parse(want.settings)
            beacon = self._retired.pop((want.kind, name), None) or want.kind(name)
            self.members[name] = Member(beacon, want.module)
        member = self.members[name]
        member.module, member.is_enabled = want.module, want.is_enabled
        member.beacon.configure(want.settings, opts)

    def drop(self, name: str) -> None:
        if name not in self.members:
            return
        beacon = self.members.pop(name).beacon
        if beacon.outlives_its_config:
            self._retired[type(beacon), name] = beacon
        with _contained(name):
            beacon.close()

    def drop_all(self) -> None:
        for name in list(self.members):
            self.drop(name)

    def collect(self) -> list[Event]:
        """Return this tick's events, ready for Salt's event bus."""
        return self.uplink.next_batch(self._share_out)

    def _share_out(self, allowance: int) -> Batch:
        """Give each beacon an equal share, and what is left over to those that want more."""
        members = [member for member in self.members.values() if member.is_enabled]
        # Each is first in its turn, and then has room for the largest event.
        self._batches += 1
        first = self._batches % max(len(members), 1)
        members = members[first:] + members[:first]
        batch, size = [], 0
        while members and size < allowance:
            share, hungry = max((allowance - size) // len(members), 1), []
            for member in members:
                name, module = member.beacon.name, member.module
                overhead = _overhead(self.minion_id, name, module)
                budget = Budget(share, MOST_BYTES - size, MOST_BYTES, overhead)
                with _contained(name):
                    events, cost = member.beacon.take(budget)
                    batch += _wrapped(events, self.minion_id, name, module)
                    member.events_sent += len(events)
                    size += cost
                    hungry += [member] if cost >= share else []
            members = hungry
        return Batch(batch, size)

    def call(
        self, kind: type[Beacon], config: list[Any], opts: Opts, functions: Mapping[str, Any]
    ) -> list[Event]:
        """Serve a module's ``beacon()``."""
        settings = merged(config)
        name = settings.get("_beacon_name", kind.kind)
        if self._is_in_tick and name in self.members:
            self.members[name].beacon.fall_due(functions)
            return []
        # Nothing will collect for this caller, or tell it how much the others took.
        if name in self.members and type(self.members[name].beacon) is not kind:
            self.drop(name)
        module = f"hotpath_{kind.kind}"
        self._enrol(name, Wanted(kind, module, settings, is_enabled=True), opts)
        beacon = self.members[name].beacon
        beacon.fall_due(functions)
        beacon.catch_up()
        share = MOST_BYTES // len(self.members)
        return beacon.take(Budget(share, share, share, _overhead(self.minion_id, name, module)))[0]

    def close(self, kind: type[Beacon], config: list[Any]) -> None:
        """Serve a module's ``close()``, which Salt calls for three different reasons."""
        name = merged(config).get("_beacon_name", kind.kind)
        if self._is_in_tick and name in self.members:
            self.members[name].beacon.skip_for_state_run()
        elif not self.is_refreshing:
            self.drop(name)

    def publish(self, opts: Opts) -> None:
        """Let ``hotpath.status`` know of the beacons."""
        beacons = {str(name): member.describe() for name, member in self.members.items()}
        if daemon.current and beacons != self._published:
            self._published = beacons
            daemon.current.publish(daemon.beacons_record(opts), {"beacons": beacons})


_rosters: dict[str, Roster] = {}
os.register_at_fork(after_in_child=_rosters.clear)


def of(opts: Opts) -> Roster:
    """Return the roster of the minion that has `opts`. One proxy process can hold many."""
    minion_id = str(opts.get("id"))
    if minion_id not in _rosters:
        _rosters[minion_id] = Roster(minion_id)
    return _rosters[minion_id]


@contextlib.contextmanager
def _contained(name: str) -> Iterator[None]:
    """Keep one beacon's fault from costing the others their tick."""
    try:
        yield
    except Exception as error:
        log_once.error(f"The beacon {name!r} failed and will be tried again: {error!r}")


def _wrapped(events: list[Event], minion_id: str, name: str, module: str) -> list[Event]:
    """Address `events` as Salt does those that ``beacon()`` returns."""
    prefix = f"salt/beacon/{minion_id}/{name}/"
    for event in events:
        event.setdefault("id", minion_id)
    return [{"tag": prefix + it.pop("tag"), "data": it, "beacon_name": module} for it in events]


@functools.lru_cache(maxsize=256)
def _overhead(minion_id: str, name: str, module: str) -> int:
    (empty,) = _wrapped([{"tag": "", "path": "", "change": ""}], minion_id, name, module)
    # The header of a long string has two bytes more.
    return len(salt.payload.dumps(empty)) + 2 * 2
