"""The doctor's checks before a roll-back: what would stock Salt refuse, or treat differently?

Where Salt has its own code to validate a config, the checks call it, so that the answer fits the
installed release.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from saltext.hotpath import _git, config
from saltext.hotpath._core import saved_config
from saltext.hotpath._monitoring.finding import Finding
from saltext.hotpath._monitoring.rollback import beacons, git
from saltext.hotpath._monitoring.rollback.finding import differs

#: A running daemon's options keep these keys after they are removed from its config files.
_REMOVABLE = (
    *("beacons", "schedule", "reactor", *config.SETTINGS),
    *(f"{role}_provider" for role in _git.ROLES),
)
_SOURCE_KEYS = ("source_address", "source_interface_name", "source_ret_port")


def findings(opts: config.Opts, pillar: config.Opts) -> Iterator[Finding]:
    """Check the pillar, and the config on disk, which is what stock Salt would start with."""
    with contextlib.suppress(saved_config.UnreadableError):
        saved = saved_config.read(opts)
        opts = {**opts, **dict.fromkeys(_REMOVABLE), **saved}
    places = {"the config": opts, "the pillar": pillar, "the master's config": pillar.get("master")}
    for place, values in places.items():
        if isinstance(values, Mapping):
            if opts.get("__role") != "master":
                yield from beacons.findings(values.get("beacons"), place)
            yield from _scheduled_jobs(values.get("schedule"), place)
    yield from beacons.merging(opts, pillar)
    yield from git.findings(opts)
    yield from _reactors(opts)
    yield from _request_options(opts)


def _scheduled_jobs(schedule: object, place: str) -> Iterator[Finding]:
    for name, job in schedule.items() if isinstance(schedule, Mapping) else ():
        if isinstance(job, Mapping) and str(job.get("function")).startswith("hotpath."):
            message = (
                f"The scheduled job {name} in {place} runs {job['function']}, so it will fail."
            )
            yield differs(message, "Remove the job, and any textfile that it has written.")


def _reactors(opts: config.Opts) -> Iterator[Finding]:
    reactors = opts.get("reactor")
    for item in reactors if isinstance(reactors, list) else ():
        for tag in item if isinstance(item, Mapping) else ():
            if str(tag).startswith("salt/hotpath/"):
                message = f"Stock Salt never fires {tag}, for which a reactor waits."
                yield differs(message, "Remove that reactor, and monitor its cause another way.")


def _request_options(opts: config.Opts) -> Iterator[Finding]:
    parts = config.parse(opts.get("hotpath")).parts
    if opts.get("__role") != "master":
        if "request_client" in parts and (keys := [key for key in _SOURCE_KEYS if opts.get(key)]):
            yield differs(
                f"Stock Salt ignores {' and '.join(keys)} for a minion's requests.",
                "Check that the master can be reached from the default address.",
            )
    elif "request_broker" in parts:
        if not opts.get("worker_pools_enabled", True):
            yield differs(
                "worker_pools_enabled: False does not work in every release of stock Salt 3008.",
                "Remove that setting, or try it on a stock master first.",
            )
        elif len(opts.get("worker_pools") or ()) > 1:
            yield differs(
                "Stock Salt may send all encrypted commands to the catch-all pool of worker_pools.",
                "Give that pool enough workers for them.",
            )
