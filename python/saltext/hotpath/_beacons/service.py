"""The service beacon: polls ``service.status``, and a native `ServiceTracker` says when to fire."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple, Union

from saltext.hotpath import config
from saltext.hotpath._beacons.base import Beacon, Event, InvalidConfigError, Settings
from saltext.hotpath._beacons.delivery import MAX_BATCH_BYTES

log = logging.getLogger(__name__)

_MAX_DELAY = 10**9
#: How many events may wait for the master, besides one for each service.
MAX_BACKLOG = 10_000

#: Whether a service runs, or for a wildcard, whether each match does.
Running = Union[bool, dict[str, bool]]


class ServiceConfig(NamedTuple):
    """One service's options, under their names in the config."""

    name: str
    onchangeonly: bool
    emitatstartup: bool
    delay: float
    is_running_state: bool | None
    uncleanshutdown: str | None
    sig: str | None


class ServiceBeacon(Beacon):
    kind = "service"
    # A pillar that fails to render removes the beacon from the config. When the beacon returns, it
    # must not fire as if the minion had restarted.
    keeps_state_when_removed = True

    def __init__(self, name: str) -> None:
        from saltext.hotpath._native import ServiceTracker

        super().__init__(name)
        self._tracker = ServiceTracker()
        self._services: list[ServiceConfig] = []
        #: The error of each service whose status cannot be had.
        self._failing: dict[str, str] = {}
        #: Each service's last status, and whether no event has told of it. This outlives a restart.
        self._last: dict[str, tuple[Running, bool]] = {}
        #: The newest event of each service and its number, to drop repeats of an unchanged status.
        self._latest: dict[str, tuple[int, Event]] = {}
        self._pushed = 0

    @staticmethod
    def parse(settings: Settings) -> list[ServiceConfig]:
        if "services" not in settings:
            raise _invalid("requires services")
        if not isinstance(settings["services"], Mapping):
            raise InvalidConfigError(
                "Services configuration item for service beacon must be a dictionary."
            )
        return [
            _parse_service(str(name), options) for name, options in settings["services"].items()
        ]

    def configure(self, settings: Settings, opts: config.Opts) -> None:
        services = self.parse(settings)
        if services != self._services:
            known = {**(self.queue.journal.recall(self._state_key) or {}), **self._last}
            names = [service.name for service in services]
            self._last = {name: known[name] for name in names if name in known}
            self._failing = {name: self._failing[name] for name in names if name in self._failing}
            self._services, self.queue.limit = services, MAX_BACKLOG + len(services)

    @property
    def _state_key(self) -> str:
        return f"services/{self.name}"

    def on_due(self, functions: Mapping[str, Any]) -> None:
        for service in self._services:
            try:
                running = _query_status(service, functions)
            except Exception as error:
                if service.name not in self._failing:
                    message = "The beacon %r cannot get the status of %r and keeps trying: %r"
                    log.error(message, self.name, service.name, error)
                self._failing[service.name] = f"service.status of {service.name!r} raised {error!r}"
            else:
                self._failing.pop(service.name, None)
                self._observe(service, running)
        self.queue.journal.remember(self._state_key, self._last)

    def _observe(self, service: ServiceConfig, running: Running) -> None:
        # Only the tracker's first status can differ from one that was saved before a restart.
        last, is_unreported = self._last.get(service.name, (running, False))
        is_unreported = is_unreported or running != last
        fires = self._tracker.observe(
            service.name,
            running,
            time.monotonic(),
            onchangeonly=service.onchangeonly,
            emitatstartup=service.emitatstartup or is_unreported,
            delay=service.delay,
            is_running_state=service.is_running_state,
        )
        self._last[service.name] = (running, is_unreported and not fires)
        if fires:
            status = {"running": running}
            if service.uncleanshutdown is not None and not running:
                status["uncleanshutdown"] = os.path.exists(service.uncleanshutdown)
            event = {service.name: status, "service_name": service.name, "tag": service.name}
            if service.onchangeonly or not self._is_waiting(event):
                self._push(event)
                self._latest[service.name] = (self._pushed, event)

    def _is_waiting(self, event: Event) -> bool:
        """Return whether the newest event of the same service equals `event`, and still waits."""
        number, latest = self._latest.get(event["service_name"], (0, None))
        return event == latest and number > self._pushed - self.queue.waiting

    def _push(self, event: Event) -> None:
        """Queue `event`. One that exceeds a batch is split, by halving its wildcard's matches."""
        if self.queue.push(event, MAX_BATCH_BYTES):
            self._pushed += 1
            return
        name = event["service_name"]
        running = event[name]["running"]
        if not isinstance(running, dict) or len(running) < 2:
            self.queue.count_loss(f"drops the events of {name!r:.200}: they are too large to send")
            return
        items, middle = list(running.items()), len(running) // 2
        for half in (items[:middle], items[middle:]):
            self._push({**event, name: {**event[name], "running": dict(half)}})

    def describe(self) -> dict[str, Any]:
        return {
            "services": [service.name for service in self._services],
            "error": next(iter(self._failing.values()), None),
            **self.queue.describe(),
        }


def _query_status(service: ServiceConfig, functions: Mapping[str, Any]) -> Running:
    keywords = {} if service.sig is None else {"sig": service.sig}
    status = functions["service.status"](service.name, **keywords)
    if isinstance(status, Mapping):
        return {str(name): bool(running) for name, running in status.items()}
    # With a `sig`, some of Salt's service modules answer with a list of pids.
    return bool(status)


def _invalid(problem: str) -> InvalidConfigError:
    return InvalidConfigError(f"Configuration for service beacon {problem}.")


def _parse_service(name: str, options: object) -> ServiceConfig:
    if not isinstance(options, Mapping):
        raise _invalid("must be a list of dictionaries")

    def boolean(key: str) -> bool | None:
        if options.get(key) is None:
            return None
        value = config.as_bool(options[key])
        if value is None:
            raise _invalid(f"has {key}: {options[key]!r} for {name!r}, which is not true or false")
        return value

    def text(key: str) -> str | None:
        return None if options.get(key) is None else str(options[key])

    return ServiceConfig(
        name,
        onchangeonly=boolean("onchangeonly") is True,
        emitatstartup=boolean("emitatstartup") is not False,
        delay=_parse_delay(name, options.get("delay") or 0),
        is_running_state=boolean("is_running_state"),
        uncleanshutdown=text("uncleanshutdown"),
        sig=text("sig"),
    )


def _parse_delay(name: str, value: object) -> float:
    try:
        if (seconds := float(str(value))) <= _MAX_DELAY:
            return max(seconds, 0)
    except ValueError:
        pass
    raise _invalid(f"has delay: {value!r} for {name!r}, which is not a number of seconds")
