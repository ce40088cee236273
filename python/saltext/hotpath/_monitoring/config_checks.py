"""The doctor's checks of the config: is it sound, is it in force, and what does it leave off?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from saltext.hotpath import _git, _monitoring, config
from saltext.hotpath._core import daemon, saved_config
from saltext.hotpath._monitoring import known_faults
from saltext.hotpath._monitoring.finding import INFO, SERIOUS, WARNING, Finding
from saltext.hotpath._monitoring.report import Status
from saltext.hotpath._monitoring.sighting import Sighting


def saved(opts: config.Opts, sightings: list[Sighting]) -> Iterator[Finding]:
    try:
        on_disk = saved_config.read(opts)
    except saved_config.UnreadableError:
        yield Finding(
            SERIOUS,
            "config_unreadable",
            f"The config in {opts['conf_file']}, or in a file that it includes, cannot be read.",
            "Mend it before the next restart. Salt's log has the line.",
        )
        return
    for fault in config.faults(on_disk):
        yield Finding(WARNING, "bad_setting", fault, "Correct the config, and restart the daemon.")
    for found in sightings:
        if found.is_running and (changes := list(_changes(found, opts, on_disk))):
            yield Finding(
                WARNING,
                "restart_awaited",
                f"The {found.role} awaits a restart for these changes: {', '.join(changes)}.",
                f"Restart salt-{found.role}.",
            )


def _changes(found: Sighting, opts: config.Opts, on_disk: config.Opts) -> Iterator[str]:
    if then := found.record.get("config"):
        now, beacons = saved_config.fingerprint(opts), found.read("beacon-config").get("digest")
        yield from now.changes_since(saved_config.Fingerprint(**then), beacons)
    else:
        off = {part for part, it in found.parts().items() if it["state"] == "off"}
        yield from (f"{part} turned on" for part in sorted(off & _monitoring.wanted(on_disk)))
    if running := found.record.get("versions"):
        installed = daemon.versions(with_libraries=False)
        for name in ("hotpath", "salt"):
            if running[name] != installed[name]:
                yield f"{name} {running[name]} replaced by {installed[name] or 'nothing'}"


def pillar(opts: config.Opts, data: config.Opts) -> Iterator[Finding]:
    configured = opts.get("beacons")
    names = (
        [str(it) for it in configured if it != "enabled"] if isinstance(configured, Mapping) else []
    )
    # With pillar_opts, the master's own config is in the pillar too.
    sources = [it for it in (data, data.get("master")) if isinstance(it, Mapping)]
    shown = [it["beacons"] for it in sources if it.get("beacons") is not None]
    hidden = [it for it in names if not any(_has_beacon(some, it) for some in shown)]
    if shown and hidden:
        yield Finding(
            SERIOUS,
            "beacons_hidden",
            "The pillar has a beacons key, which hides all beacons in the minion's config. "
            f"These do not run: {', '.join(sorted(hidden))}.",
            "Keep all of this minion's beacons in pillar, or all in its config.",
        )
    if "hotpath" in data and not _monitoring.wanted(opts):
        yield Finding(
            INFO,
            "set_in_pillar",
            "The pillar has a hotpath key, but parts are turned on only by the config.",
            "Put hotpath: true in the minion's config, and restart it.",
        )


def _has_beacon(beacons: object, name: str) -> bool:
    return isinstance(beacons, Mapping) and name in map(str, beacons)


def idle_parts(opts: config.Opts, status: Status) -> Iterator[Finding]:
    """Find the parts that are on, and yet leave the work to stock."""
    on = {part for part, it in status["parts"].items() if it["state"] == "on"}
    transport = opts.get("transport", "zeromq")
    if transport != "zeromq" and (idle := sorted(on & {"request_broker", "request_client"})):
        yield Finding(
            INFO,
            "part_idle",
            f"The transport is {transport}, so stock Salt runs in place of {' and '.join(idle)}.",
            "Use transport: zeromq throughout the fleet, or leave it so.",
        )
    has_remotes = {
        "gitfs": bool(opts.get("gitfs_remotes")),
        "git_pillar": any(
            isinstance(it, Mapping) and "git" in it for it in opts.get("ext_pillar") or ()
        ),
    }
    for role, has_some in has_remotes.items():
        if has_some and _git.PART in on & _monitoring.wanted(opts) and not _git.serves(role, opts):
            yield Finding(
                INFO,
                "part_idle",
                f"One of Salt's providers serves {role}, so git_provider does nothing for it.",
                f"Set {role}_provider: hotpath, unless it needs ~/.ssh/config or git's helpers.",
            )


def stock_faults(status: Status) -> Iterator[Finding]:
    """Name the faults of this side's parts that are not on. With none on, name both sides'."""
    lacking = {part for part in config.PARTS if status["parts"][part]["state"] != "on"}
    for side, parts in known_faults.PARTS.items():
        if side == status["daemon"]["role"] or lacking == set(config.PARTS):
            for part in (part for part in parts if part in lacking):
                for fault in known_faults.ended_by(part):
                    yield Finding(
                        INFO,
                        "known_fault",
                        f"Salt {status['versions']['salt']} {fault}.",
                        f"Turn on the part {part} in the {side}'s config, and restart it.",
                    )
