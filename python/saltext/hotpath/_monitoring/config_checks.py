"""The doctor's checks of the config: is it valid, is it applied, and which parts are off?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from saltext.hotpath import _git, _monitoring, config
from saltext.hotpath._beacons import sources
from saltext.hotpath._core import saved_config
from saltext.hotpath._git import remote_settings
from saltext.hotpath._monitoring import recorder, stock_bugs
from saltext.hotpath._monitoring.daemon_info import DaemonInfo
from saltext.hotpath._monitoring.finding import INFO, SERIOUS, WARNING, Finding
from saltext.hotpath._monitoring.report import Status


def saved(opts: config.Opts, daemons: list[DaemonInfo]) -> Iterator[Finding]:
    """Check the config on disk, and compare it with what each daemon started with."""
    try:
        on_disk = saved_config.read(opts)
    except saved_config.UnreadableError:
        yield Finding(
            SERIOUS,
            "config_unreadable",
            f"The config in {opts['conf_file']}, or in a file that it includes, cannot be read.",
            "Fix it before the next restart. Salt's log names the line.",
        )
        return
    for error in config.faults(on_disk):
        yield Finding(WARNING, "bad_setting", error, "Correct the config, and restart the daemon.")
    # The defaults in `opts` name winrepo's remotes, and say which daemon this is.
    in_effect = {**opts, config.GIT_REMOTES.key: None, **on_disk}
    for error, affects_signers in remote_settings.faults(in_effect):
        severity = SERIOUS if affects_signers else WARNING
        yield Finding(severity, "bad_setting", error, "Correct the config, and restart the daemon.")
    for info in daemons:
        if info.is_running and (changes := list(_changes_awaiting_restart(info, opts, on_disk))):
            yield Finding(
                WARNING,
                "restart_awaited",
                f"The {info.role} awaits a restart for these changes: {', '.join(changes)}.",
                f"Restart salt-{info.role}.",
            )


def _changes_awaiting_restart(
    info: DaemonInfo, opts: config.Opts, on_disk: config.Opts
) -> Iterator[str]:
    if at_start := info.summary.get("config"):
        now, beacons = saved_config.digests(opts), info.read("beacon-config").get("digest")
        yield from now.changes_since(saved_config.ConfigDigests(**at_start), beacons)
    else:
        # The daemon has stored no digests, as when it started with every part off.
        off = {part for part, state in info.part_states().items() if state["state"] == "off"}
        yield from (
            f"{part} turned on" for part in sorted(off & _monitoring.requested_parts(on_disk))
        )
    if running := info.summary.get("versions"):
        installed = recorder.versions(with_libraries=False)
        for name in ("hotpath", "salt"):
            if running[name] != installed[name]:
                yield f"{name} {running[name]} replaced by {installed[name] or 'nothing'}"


def pillar(opts: config.Opts, data: config.Opts) -> Iterator[Finding]:
    """Find beacons that the pillar hides, and a ``hotpath`` key in pillar, which does nothing."""
    hidden = sources.hidden_by_pillar(opts, data)
    if hidden and not sources.is_merging(opts):
        yield Finding(
            SERIOUS,
            "beacons_hidden",
            "The pillar has a beacons key, which hides all beacons in the minion's config. "
            f"These do not run: {', '.join(hidden)}.",
            "Set hotpath_merge_beacons: true in the minion's config, with the part beacons on, and "
            "restart it. Or keep all of its beacons in pillar, or all in its config.",
        )
    if "hotpath" in data and not _monitoring.requested_parts(opts):
        yield Finding(
            INFO,
            "set_in_pillar",
            "The pillar has a hotpath key, but parts are turned on only by the config.",
            "Put hotpath: true in the minion's config, and restart it.",
        )


def idle_parts(opts: config.Opts, status: Status) -> Iterator[Finding]:
    """Find the parts that are on, and yet leave the work to stock."""
    on = {part for part, state in status["parts"].items() if state["state"] == "on"}
    transport = opts.get("transport", "zeromq")
    if transport != "zeromq" and (idle := sorted(on & {"request_broker", "request_client"})):
        yield Finding(
            INFO,
            "part_idle",
            f"The transport is {transport}, so stock Salt runs in place of {' and '.join(idle)}.",
            "Use transport: zeromq throughout the fleet, or ignore this.",
        )
    has_remotes = {
        "gitfs": bool(opts.get("gitfs_remotes")),
        "git_pillar": any(
            isinstance(source, Mapping) and "git" in source
            for source in opts.get("ext_pillar") or ()
        ),
    }
    is_provider_on = _git.PART in on & _monitoring.requested_parts(opts)
    left_to_stock = status["parts"][_git.PART].get("left_to_stock", {})
    for role, reason in left_to_stock.items():
        yield Finding(
            WARNING,
            "role_left_to_stock",
            f"One of Salt's providers serves {role} in place of git_provider: {reason}.",
            f"Remove that cause, and restart. To stay with stock, name it in {role}_provider.",
        )
    for role, has_any in has_remotes.items():
        is_stock_named = opts.get(f"{role}_provider") and not _git.is_named(role, opts)
        is_chosen = _git.is_named(role, opts) or _git.PART in config.choice(opts).parts
        if has_any and is_provider_on and (is_stock_named or not is_chosen):
            yield Finding(
                INFO,
                "part_idle",
                f"One of Salt's providers serves {role}, so git_provider does nothing for it.",
                f"Set {role}_provider: hotpath. If its remotes need ~/.ssh/config or git's "
                "helpers, also set hotpath_git_transport: git.",
            )


def known_stock_bugs(status: Status) -> Iterator[Finding]:
    """List the bugs that this daemon's parts would fix if on. With none on, list every part's."""
    not_on = {part for part in config.PARTS if status["parts"][part]["state"] != "on"}
    for side, parts in stock_bugs.PARTS.items():
        if side == status["daemon"]["role"] or not_on == set(config.PARTS):
            for part in (part for part in parts if part in not_on):
                for bug in stock_bugs.fixed_by(part):
                    yield Finding(
                        INFO,
                        "known_fault",
                        f"Salt {status['versions']['salt']} {bug}.",
                        f"Turn on the part {part} in the {side}'s config, and restart it.",
                    )
