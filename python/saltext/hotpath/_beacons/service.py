"""The service beacon: polls ``service.status``, and a native `ServiceTracker` says when to fire."""

from __future__ import annotations

import logging
import os
import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import salt.payload

from saltext.hotpath import config
from saltext.hotpath._beacons.base import Beacon, ByteBudget, Event, InvalidConfigError, Settings
from saltext.hotpath._core import log_once

log = logging.getLogger(__name__)

_MAX_DELAY = 10**9
#: How many events may wait for the master, besides one for each service.
MAX_BACKLOG = 10_000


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
        self._failing: set[str] = set()
        self._waiting: deque[Event] = deque()
        #: The newest waiting event of each service, to drop repeats of an unchanged status.
        self._latest: dict[str, Event] = {}
        #: The unsent fragments of an event that was too large for one tick.
        self._fragments: deque[Event] = deque()
        self._overflows = 0
        self._last_overflow: float | None = None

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
        self._services = self.parse(settings)

    def on_due(self, functions: Mapping[str, Any]) -> None:
        for service in self._services:
            try:
                running = _query_status(service, functions)
            except Exception as error:
                if service.name not in self._failing:
                    message = "The beacon %r cannot get the status of %r and keeps trying: %r"
                    log.error(message, self.name, service.name, error)
                self._failing.add(service.name)
            else:
                self._failing.discard(service.name)
                self._observe(service, running)

    def _observe(self, service: ServiceConfig, running: bool | dict[str, bool]) -> None:
        if self._tracker.observe(
            service.name,
            running,
            time.monotonic(),
            onchangeonly=service.onchangeonly,
            emitatstartup=service.emitatstartup,
            delay=service.delay,
            is_running_state=service.is_running_state,
        ):
            status = {"running": running}
            if service.uncleanshutdown is not None and not running:
                status["uncleanshutdown"] = os.path.exists(service.uncleanshutdown)
            event = {service.name: status, "service_name": service.name, "tag": service.name}
            if service.onchangeonly or event != self._latest.get(service.name):
                self._push(event)

    def _push(self, event: Event) -> None:
        if len(self._waiting) >= MAX_BACKLOG + len(self._services):
            self._count_loss("drops its oldest events: too many wait for the master")
            self._pop()
        self._waiting.append(event)
        self._latest[event["service_name"]] = event

    def _count_loss(self, warning: str) -> None:
        log_once.warning(f"The beacon {self.name!r} {warning}")
        self._overflows += 1
        self._last_overflow = time.time()

    def _pop(self) -> Event:
        event = self._waiting.popleft()
        if self._latest.get(event["service_name"]) is event:
            del self._latest[event["service_name"]]
        return event

    def take(self, budget: ByteBudget) -> tuple[list[Event], int]:
        events, spent = [], 0
        while (self._fragments or self._waiting) and spent < budget.share:
            event = self._fragments[0] if self._fragments else self._waiting[0]
            cost = budget.overhead + len(salt.payload.dumps(event))
            if cost <= budget.max_event and spent + cost > budget.limit:
                break
            if self._fragments:
                self._fragments.popleft()
            else:
                self._pop()
            if cost > budget.max_event:
                self._split(event)
            else:
                spent += cost
                events.append(event)
        return events, spent

    def _split(self, event: Event) -> None:
        """Split an oversized event into two, each with half of the wildcard's matches."""
        name = event["service_name"]
        running = event[name]["running"]
        if not isinstance(running, dict) or len(running) < 2:
            self._count_loss(f"drops the events of {name!r:.200}: they are too large to send")
            return
        items, middle = list(running.items()), len(running) // 2
        for half in (items[middle:], items[:middle]):
            self._fragments.appendleft({**event, name: {**event[name], "running": dict(half)}})

    def describe(self) -> dict[str, Any]:
        return {
            "services": [service.name for service in self._services],
            "backlog": len(self._waiting) + bool(self._fragments),
            "backlog_limit": MAX_BACKLOG + len(self._services),
            "overflows": self._overflows,
            "last_overflow": self._last_overflow,
        }


def _query_status(service: ServiceConfig, functions: Mapping[str, Any]) -> bool | dict[str, bool]:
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
