"""The interface that each beacon implements for the registry."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import Any, ClassVar

from saltext.hotpath._beacons import common_settings, journal
from saltext.hotpath.config import Opts

Event = journal.Event
Settings = Mapping[str, Any]


class InvalidConfigError(ValueError):
    """A beacon's config is invalid. The message is what ``validate`` returns to Salt."""


class ByteBudget:
    """How many bytes of serialized events a beacon may return from one `Beacon.take`."""

    def __init__(self, share: int, limit: int, max_event: int, overhead: int) -> None:
        #: The soft limit: stop once this much has been taken.
        self.share = share
        #: The hard limit: never take more than this.
        self.limit = limit
        #: The highest `limit` of any call. A larger event would block the queue for ever.
        self.max_event = max_event
        #: The bytes that Salt's wrapping adds to each event.
        self.overhead = overhead


def merged(config: list[Any]) -> dict[str, Any]:
    """Merge Salt's list of one-key mappings into a single mapping. A later key wins."""
    settings: dict[str, Any] = {}
    for item in config:
        if isinstance(item, Mapping):
            settings.update(item)
    return settings


class Beacon(abc.ABC):
    """One configured beacon.

    In each tick the registry calls `configure`, then `on_due` if the beacon's interval has passed,
    then `end_tick`, and then `take` if the master is ready for more events. A beacon either pushes
    its events to its `queue`, or has the queue mirror them and returns them from `take`.
    """

    #: The name of the stock beacon that this class replaces.
    kind: ClassVar[str]
    #: Whether the beacon resumes with its old state if it leaves the config and comes back.
    keeps_state_when_removed: ClassVar[bool] = False

    #: The registry sets this before the first `configure`.
    queue: journal.EventQueue

    def __init__(self, name: str) -> None:
        self.name = name

    @classmethod
    def validate(cls, config: object) -> tuple[bool, str]:
        if not isinstance(config, list):
            return False, f"Configuration for {cls.kind} beacon must be a list."
        settings = merged(config)
        if problem := common_settings.find_problem(settings):
            return False, f"Configuration for {cls.kind} beacon {problem}"
        try:
            cls.parse(settings)
        except InvalidConfigError as error:
            return False, str(error)
        return True, "Valid beacon configuration"

    @staticmethod
    @abc.abstractmethod
    def parse(settings: Settings) -> object:
        """Parse `settings`, or raise `InvalidConfigError`."""

    @abc.abstractmethod
    def configure(self, settings: Settings, opts: Opts) -> None:
        """Apply `settings`, or raise `InvalidConfigError` and keep the previous ones."""

    @abc.abstractmethod
    def on_due(self, functions: Mapping[str, Any]) -> None:
        """Handle Salt's request for events. `functions` are Salt's execution modules."""

    def take(self, budget: ByteBudget) -> tuple[list[Event], int]:
        """Remove the oldest due events that fit `budget`. Return them and their cost in bytes."""
        return [], 0

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the beacon's entry in ``hotpath.status``."""

    def on_skipped_for_state_run(self) -> None:  # noqa: B027
        """Note that the beacon was due, but Salt skipped it because of a state run."""

    def begin_end_tick(self) -> None:  # noqa: B027
        """Start the work that `end_tick` waits for, so that all beacons do it side by side."""

    def end_tick(self) -> None:  # noqa: B027
        """Finish a tick, after Salt has called or skipped the beacon."""

    def begin_stop(self) -> None:
        """Start to queue every change so far, since the minion is stopping."""
        self.begin_end_tick()

    def finish_stop(self, seconds: float) -> None:
        """Wait up to `seconds` for what `begin_stop` started, and release all resources."""
        self.end_tick()
        self.close()

    def close(self) -> None:  # noqa: B027
        """Release the beacon's resources, since it has left the config."""
