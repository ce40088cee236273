"""What the inotify and service beacons have in common."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from saltext.hotpath._beacons import quoting
from saltext.hotpath.config import Opts

Event = dict[str, Any]
Settings = Mapping[str, Any]


class InvalidConfigError(ValueError):
    """Its text is what ``validate`` says."""


class Budget:
    """How much a beacon may hand over, in serialized bytes."""

    def __init__(self, share: int, limit: int, max_event: int, overhead: int) -> None:
        #: Stop once this much is taken.
        self.share = share
        #: Never take more than this.
        self.limit = limit
        #: The highest that `limit` ever is. A larger event would wait for ever.
        self.max_event = max_event
        #: What Salt's wrapping adds to each event.
        self.overhead = overhead


def merged(config: list[Any]) -> dict[str, Any]:
    """Return the one mapping that Salt's list of settings stands for."""
    settings: dict[str, Any] = {}
    for item in config:
        if isinstance(item, Mapping):
            settings.update(item)
    return settings


class Beacon(abc.ABC):
    """One configured beacon. In each tick it is configured, perhaps called, and then emptied."""

    #: The name of the stock beacon that it replaces.
    kind: ClassVar[str]
    #: Whether it carries on from where it was if it leaves the config and comes back.
    outlives_its_config: ClassVar[bool] = False

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def validate(cls, config: object) -> tuple[bool, str]:
        if not isinstance(config, list):
            return False, f"Configuration for {cls.kind} beacon must be a list."
        settings = merged(config)
        if fault := quoting.fault(settings):
            return False, f"Configuration for {cls.kind} beacon {fault}"
        try:
            cls.parse(settings)
        except InvalidConfigError as error:
            return False, str(error)
        return True, "Valid beacon configuration"

    @staticmethod
    @abc.abstractmethod
    def parse(settings: Settings) -> object:
        """Understand `settings`, or raise `InvalidConfigError`."""

    @abc.abstractmethod
    def configure(self, settings: Settings, opts: Opts) -> None:
        """Apply `settings`, or raise `InvalidConfigError` and keep the last ones."""

    @abc.abstractmethod
    def fall_due(self, functions: Mapping[str, Any]) -> None:
        """Salt asks for events. `functions` are its execution modules."""

    @abc.abstractmethod
    def take(self, budget: Budget) -> tuple[list[Event], int]:
        """Return the oldest due events that fit `budget`, and their cost."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return what ``hotpath.status`` says of it."""

    def skip_for_state_run(self) -> None:  # noqa: B027
        """Salt would have asked for events, but for a state run."""

    def catch_up(self) -> None:  # noqa: B027
        """Salt is done with it for this tick."""

    def close(self) -> None:  # noqa: B027
        """Give back what it holds."""
