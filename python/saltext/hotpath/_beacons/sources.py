"""Which beacons a minion runs: those of its config or its pillar, as ``beacons.*`` jobs left them.

Salt takes all beacons from the pillar if it has a ``beacons`` key, while its jobs change only the
config's. So on stock those jobs have no effect once the pillar has that key.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import log_once, parts

#: The key beside the beacons' names that switches all of them.
ALL = "enabled"


def in_pillar(pillar: Any) -> Mapping[Any, Any] | None:
    """Return the pillar's beacons, or None if it has no such key."""
    # With pillar_opts, the master's own config is in the pillar too, and Salt prefers it.
    places = [
        place for place in (pillar, (pillar or {}).get("master")) if isinstance(place, Mapping)
    ]
    found = [place["beacons"] for place in places if place.get("beacons") is not None]
    beacons = {key: value for each in found for key, value in _as_mapping(each).items()}
    return beacons if found else None


def hidden_by_pillar(opts: config.Opts, pillar: Any) -> list[str]:
    """Return the names of the config's beacons that stock does not run because of `pillar`."""
    winners = in_pillar(pillar)
    names = {*map(str, _as_mapping(opts.get("beacons")))} - {ALL}
    return [] if winners is None else sorted(names - {*map(str, winners)})


def is_merging(opts: config.Opts) -> bool:
    return config.MERGE_BEACONS.read(opts) and parts.is_on("beacons", opts)


def to_run(chosen: object, opts: config.Opts) -> Mapping[Any, Any]:
    """Return the beacons that Salt has `chosen`, and if merging is on, the config's others."""
    if not isinstance(chosen, Mapping):
        log_once.error("The beacons key is ignored: it must be a mapping from names to configs.")
        chosen = {}
    return {**_as_mapping(opts.get("beacons")), **chosen} if is_merging(opts) else chosen


def has_failed(pillar: Any) -> bool:
    """Return whether `pillar` did not render, so that its beacons are only gone for a while."""
    return bool(pillar and pillar.get("_errors"))


class PillarBeacons:
    """The pillar's beacons. Those that a pillar with errors lacks stay until it renders again."""

    def __init__(self) -> None:
        self._latest: Mapping[Any, Any] | None = None

    def kept(self, chosen: object, opts: config.Opts) -> object:
        """Return the beacons that Salt has `chosen`, or would have if the pillar had rendered."""
        pillar = opts.get("pillar")
        if self._latest is not None and has_failed(pillar) and parts.is_on("beacons", opts):
            self._latest = {**self._latest, **(in_pillar(pillar) or {})}
            return self._latest
        self._latest = in_pillar(pillar)
        return chosen


class Switches:
    """What jobs have enabled or disabled against the pillar's word, by beacon name or `ALL`.

    A switch lasts until the pillar agrees with it or drops that beacon, so that the pillar's next
    change counts again.
    """

    def __init__(self) -> None:
        self._values: dict[Any, bool] = {}

    def set(self, name: Any, is_enabled: bool) -> None:
        self._values[name] = is_enabled

    def clear(self) -> None:
        self._values.clear()

    def applied(self, beacons: Mapping[Any, Any], opts: config.Opts) -> Mapping[Any, Any]:
        """Return `beacons` with the ``enabled`` settings that are in force."""
        self._expire(opts.get("pillar"))
        changed: dict[Any, Any] = {}
        for name, is_enabled in self._values.items():
            if name == ALL:
                changed[ALL] = is_enabled
            elif isinstance(beacons.get(name), list):
                changed[name] = [*without_enabled(beacons[name]), {"enabled": is_enabled}]
        # This is where ``beacons.disable`` writes, and what ``beacons.save`` keeps.
        if not _as_mapping(opts.get("beacons")).get(ALL, True):
            changed[ALL] = False
        return {**beacons, **changed} if changed else beacons

    def _expire(self, pillar: Any) -> None:
        if self._values and not has_failed(pillar):
            beacons = in_pillar(pillar) or {}
            self._values = {
                name: value
                for name, value in self._values.items()
                if _says_enabled(beacons, name) not in (value, None)
            }


def without_enabled(items: list[Any]) -> list[Any]:
    """Return a beacon's `items` without its ``enabled`` setting."""
    kept = []
    for item in items:
        if not (isinstance(item, Mapping) and "enabled" in item):
            kept.append(item)
        elif len(item) > 1:
            kept.append({key: value for key, value in item.items() if key != "enabled"})
    return kept


def _says_enabled(beacons: Mapping[Any, Any], name: Any) -> bool | None:
    """Return whether `beacons` enables `name`, or None if it has no such beacon."""
    if name == ALL:
        return bool(beacons.get(ALL, True))
    if not isinstance(beacons.get(name), list):
        return None
    values = [item["enabled"] for item in beacons[name] if "enabled" in _as_mapping(item)]
    return not values or config.as_bool(values[-1]) is not False


def _as_mapping(value: object) -> Mapping[Any, Any]:
    return value if isinstance(value, Mapping) else {}
