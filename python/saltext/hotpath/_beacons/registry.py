"""The registry of a minion's running beacons, and of the way that their events take to a master.

The registry outlives Salt's beacon loader, so a refresh loses no watch and no event. Its journal
outlives the process.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from saltext.hotpath._beacons import journal
from saltext.hotpath._beacons.base import (
    Beacon,
    ByteBudget,
    Event,
    InvalidConfigError,
    Settings,
    merged,
)
from saltext.hotpath._beacons.batches import Batcher
from saltext.hotpath._beacons.delivery import (
    MAX_BATCH_BYTES,
    MAX_EVENT_BYTES,
    DeliveryTracker,
    EventBatch,
)
from saltext.hotpath._beacons.journal import FOREIGN, EventQueue, Journal
from saltext.hotpath._core import daemon, log_once, parts
from saltext.hotpath.config import BEACON_BACKLOG, Opts

log = logging.getLogger(__name__)

#: In seconds. A stop waits this long for a tick, and then for all beacons together to queue their
#: last changes.
_STOP_TIMEOUT = 5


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

    def __init__(self, beacon: Beacon) -> None:
        self.beacon = beacon
        self.is_enabled = True
        #: What the beacon has raised in this tick.
        self.error: str | None = None

    def describe(self) -> dict[str, Any]:
        queue, own = self.beacon.queue, self.beacon.describe()
        status = {**_describe(queue), "enabled": self.is_enabled, **own}
        if queue.kind == "inotify":
            # The events from before a restart wait in the queue, and the newer ones in the watcher.
            status["backlog"] += queue.waiting
        return {**status, "error": self.error or own.get("error")}


class BeaconRegistry:
    """Our beacons in one minion, by name, and the events of all its beacons."""

    def __init__(self, opts: Opts, *, is_durable: bool) -> None:
        self.minion_id = str(opts.get("id"))
        self.running: dict[str, RunningBeacon] = {}
        self.journal = Journal(self.minion_id, journal.folder(opts) if is_durable else None)
        self._batcher = Batcher(self._take_from_beacon)
        self.delivery = DeliveryTracker(self._batcher.confirm)
        self.ticks = 0
        #: Salt is closing its beacons only to load them again.
        self.is_refreshing = False
        #: Called when the minion stops, before the journal is closed.
        self.on_stop: list[Callable[[], None]] = []
        #: Whether the events of stock and custom beacons also wait for a master.
        self._keeps_foreign_events = is_durable and parts.is_on("beacons", opts)
        self._foreign_limit = int(BEACON_BACKLOG.read(opts))
        self._is_in_tick = False
        self._busy_until = 0.0
        self._configured: Mapping[str, BeaconConfig] = {}
        #: The running beacons, by their queues.
        self._owners: dict[EventQueue, RunningBeacon] = {}
        #: Beacons that left the config and keep their state, by class and name.
        self._removed: dict[tuple[type[Beacon], str], Beacon] = {}
        self._published: dict[str, Any] = {}

    @contextlib.contextmanager
    def tick(self, configured: Mapping[str, BeaconConfig], opts: Opts) -> Iterator[None]:
        """Make the running beacons match `configured`, for one tick.

        Inside the ``with`` block, Salt calls the beacons that are due.
        """
        self.ticks += 1
        self._configured = configured
        for name, entry in list(self.running.items()):
            entry.error = None
            if name not in configured or type(entry.beacon) is not configured[name].kind:
                self.drop(name)
        for name, config in configured.items():
            # Salt logs an invalid config. Until it is fixed, the last valid one stays in force.
            try:
                self._configure(name, config, opts)
            except InvalidConfigError:
                pass
            except Exception as error:
                self._note_error(name, error)
        self._is_in_tick = True
        try:
            yield
        finally:
            self._is_in_tick = False
        self._for_each(lambda beacon: beacon.begin_end_tick())
        self._for_each(lambda beacon: beacon.end_tick())

    def _for_each(self, action: Callable[[Beacon], None]) -> None:
        for name, entry in self.running.items():
            try:
                action(entry.beacon)
            except Exception as error:
                self._note_error(name, error)

    def _configure(self, name: str, config: BeaconConfig, opts: Opts) -> None:
        """Apply `config` to the beacon `name`, and start the beacon first if need be."""
        if name not in self.running:
            if not config.is_enabled:
                return
            config.kind.parse(config.settings)
            beacon = self._removed.pop((config.kind, name), None) or config.kind(name)
            beacon.queue = self.journal.queue(beacon.kind, name)
            self.running[name] = self._owners[beacon.queue] = RunningBeacon(beacon)
        entry = self.running[name]
        entry.beacon.queue.module, entry.is_enabled = config.module, config.is_enabled
        entry.beacon.configure(config.settings, opts)

    def drop(self, name: str) -> None:
        if name not in self.running:
            return
        entry = self.running.pop(name)
        beacon = entry.beacon
        del self._owners[beacon.queue]
        if beacon.keeps_state_when_removed:
            self._removed[type(beacon), name] = beacon
        elif waiting := entry.describe()["backlog"]:
            log.warning("The beacon %r is removed, and drops its %d waiting events", name, waiting)
        try:
            beacon.close()
        except Exception as error:
            self._note_error(name, error)
        if not beacon.keeps_state_when_removed:
            beacon.queue.end_mirror()

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Put off a stop signal, whose exception would lose the events that are in hand."""
        self._busy_until = time.monotonic() + _STOP_TIMEOUT
        try:
            yield
        finally:
            self._busy_until = 0.0

    def is_busy(self) -> bool:
        """Return whether a stop should wait a moment, for `busy` or for a master's reply."""
        return time.monotonic() < self._busy_until or self.delivery.expects_reply_soon()

    def stop(self) -> None:
        """Queue every change so far, and save the journal, since the minion is stopping."""
        deadline = time.monotonic() + _STOP_TIMEOUT
        try:
            for name, entry in self.running.items():
                if entry.describe().get("stalled"):
                    self.journal.note_stall(name)
            self._for_each(lambda beacon: beacon.begin_stop())
            self._for_each(lambda beacon: beacon.finish_stop(max(deadline - time.monotonic(), 0)))
            for callback in self.on_stop:
                callback()
        finally:
            self.journal.close()

    def _note_error(self, name: str, error: Exception) -> None:
        """Log one beacon's exception, which must not cost the other beacons their tick."""
        log_once.error(f"The beacon {name!r} failed and will be tried again: {error!r}")
        if name in self.running:
            self.running[name].error = repr(error)

    def collect(self, foreign: Sequence[Event], paced: Iterable[object]) -> list[Event]:
        """Return this tick's events, ready for Salt's event bus.

        `foreign` are those that stock and custom beacons have returned in this tick. The beacons
        named in `paced` run only while their queue `has_room`.
        """
        if self._keeps_foreign_events:
            paced_queues = set(map(self._foreign_queue, paced))
            for event in foreign:
                self._keep(event, paced_queues)
            foreign = ()
        self.journal.commit()
        return [*foreign, *self.delivery.next_batch(self._fill_batch)]

    def _keep(self, event: Event, paced_queues: set[EventQueue]) -> None:
        queue = self._foreign_queue(event["tag"].removeprefix(f"salt/beacon/{self.minion_id}/"))
        queue.module = event.get("beacon_name", queue.module)
        queue.is_paced = queue in paced_queues
        try:
            if not queue.push(event, MAX_EVENT_BYTES):
                queue.count_loss("drops an event that is too large for the minion's event bus")
        except Exception as error:
            queue.count_loss(f"drops an event that Salt cannot serialize: {type(error).__name__}")

    def _foreign_queue(self, name: object) -> EventQueue:
        """Return the queue of a beacon, by its name or by the end of a tag that starts with it."""
        queue = self.journal.queue(FOREIGN, str(name).partition("/")[0])
        queue.limit = self._foreign_limit
        return queue

    def has_room(self, name: object) -> bool:
        """Return whether the queue of a stock or custom beacon is less than half full."""
        return self._foreign_queue(name).is_half_empty()

    def _fill_batch(self, batch_limit: int) -> EventBatch:
        candidates = [*self._owners, *self.journal.backlogged()]
        queues = list(filter(self._may_send, dict.fromkeys(candidates)))
        batch = self._batcher.fill(queues, batch_limit)
        if batch.events and self.delivery.has_master:
            self.journal.native.wait_for_confirmations()
        return batch

    def _may_send(self, queue: EventQueue) -> bool:
        """Only a disabled inotify beacon holds its events back, since it goes on making them."""
        if queue.kind != "inotify":
            return True
        entry = self._owners.get(queue) or self._configured.get(queue.name)
        return entry is None or entry.is_enabled

    def _take_from_beacon(self, queue: EventQueue, budget: ByteBudget) -> tuple[list[Event], int]:
        if entry := self._owners.get(queue):
            try:
                return entry.beacon.take(budget)
            except Exception as error:
                self._note_error(entry.beacon.name, error)
        return [], 0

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
        events, _ = self._batcher.take(beacon.queue, share, share)
        beacon.queue.confirm(len(events))
        self.journal.commit()
        return events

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
        beacons = {
            queue.name: {**_describe(queue), "enabled": True, **queue.describe()}
            for queue in self.journal.queues()
            if queue not in self._owners and (queue.waiting or queue.overflows)
        }
        beacons.update((str(name), entry.describe()) for name, entry in self.running.items())
        if daemon.current and beacons != self._published:
            self._published = beacons
            daemon.current.publish(daemon.beacons_record(opts), {"beacons": beacons})


_registries: dict[str, BeaconRegistry] = {}
os.register_at_fork(after_in_child=_registries.clear)


def for_minion(opts: Opts, *, is_durable: bool = False) -> BeaconRegistry:
    """Return the registry of the minion that has `opts`. One proxy process can hold many.

    Its journal is on disk in a daemon's own process or with `is_durable`, and so not in a job or in
    ``salt-call``.
    """
    minion_id = str(opts.get("id"))
    if minion_id not in _registries:
        is_daemon = daemon.current is not None and daemon.current.pid == os.getpid()
        _registries[minion_id] = BeaconRegistry(opts, is_durable=is_durable or is_daemon)
    return _registries[minion_id]


def find(opts: Opts) -> BeaconRegistry | None:
    return _registries.get(str(opts.get("id")))


def existing() -> list[BeaconRegistry]:
    return list(_registries.values())


def stop_all() -> None:
    """Stop every registry of this process. `for_minion` then starts from the journals again."""
    for minion_id, registry in list(_registries.items()):
        # A signal to the minion's process group comes twice, since Salt's supervisor forwards it.
        with registry.busy():
            try:
                registry.stop()
            finally:
                del _registries[minion_id]


def _describe(queue: EventQueue) -> dict[str, Any]:
    return {"module": queue.module, "events_sent": queue.events_sent}
