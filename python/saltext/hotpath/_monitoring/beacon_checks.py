"""The doctor's checks for a beacon that watches nothing, or less than its config says."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from saltext.hotpath import config
from saltext.hotpath._monitoring.finding import SERIOUS, WARNING, Finding
from saltext.hotpath._monitoring.report import Status

_APPLY = "Then refresh the pillar, or restart the minion if the beacon is in its config."


def findings(status: Status) -> Iterator[Finding]:
    for name, beacon in status.get("beacons", {}).items():
        if beacon.get("enabled", True):
            yield from _of_beacon(f"The beacon {name}", beacon)


def shape(opts: config.Opts, pillar: config.Opts) -> Iterator[Finding]:
    """Find a ``beacons`` key that is not a mapping, so that the status has none of its beacons."""
    for place, values in (("the config", opts), ("the pillar", pillar)):
        if values.get("beacons") and not isinstance(values["beacons"], Mapping):
            yield Finding(
                SERIOUS,
                "beacon_invalid",
                f"The beacons key in {place} is not a mapping, so none of its beacons runs.",
                f"Write each beacon's name as a key, with no dash before it. {_APPLY}",
            )


def _of_beacon(subject: str, beacon: Status) -> Iterator[Finding]:
    if reason := beacon.get("invalid"):
        # Only a beacon of ours has these keys, and only once it has had a valid config.
        is_running = "watches" in beacon or "services" in beacon
        effect = "runs with its last valid config" if is_running else "does not run"
        yield Finding(
            SERIOUS,
            "beacon_invalid",
            f"{subject} has an invalid config, and {effect}: {reason.rstrip('.')}.",
            f"Correct its config, or install what its module needs. {_APPLY}",
        )
    if error := beacon.get("error"):
        yield Finding(
            SERIOUS,
            "beacon_failing",
            f"{subject} fails: {error.rstrip('.')}.",
            "Check its config and its module. The minion's log has the details.",
        )
    for path, problem in beacon.get("skipped_paths", {}).items():
        yield Finding(
            SERIOUS,
            "beacon_path_skipped",
            f"{subject} skips the path {path}, because {problem}.",
            f"Let the minion's user read that path, or correct the beacon's config. {_APPLY}",
        )
    if beacon.get("paths") == []:
        yield Finding(
            WARNING,
            "beacon_path_missing",
            f"{subject} has no path, so it watches nothing.",
            f"Add one under its files. {_APPLY}",
        )
    for path in beacon.get("missing_paths", ()):
        yield Finding(
            WARNING,
            "beacon_path_missing",
            f"{subject} watches {path}, which does not exist.",
            "Check the spelling. If the path is yet to be created, the beacon finds it then.",
        )
