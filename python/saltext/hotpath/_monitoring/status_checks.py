"""The doctor's checks of the status: the daemon, its beacons, remotes and locks."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator

from saltext.hotpath import config
from saltext.hotpath._core import parts
from saltext.hotpath._monitoring import remote_advice
from saltext.hotpath._monitoring.finding import INFO, SERIOUS, WARNING, Finding, usage_severity
from saltext.hotpath._monitoring.report import Status, unix_time

#: A lock that is this many seconds old has been forgotten, or its holder hangs.
_OLD_LOCK_AGE = 3600
#: For how many seconds a beacon's overflow or restart is reported.
_INCIDENT_WINDOW = 3600
#: For how many seconds a refused watch is reported. A beacon retries in each tick, so an older
#: refusal has been resolved.
_LIMIT_HIT_WINDOW = 60

_STAND_DOWN_FIXES = {
    parts.INCOMPATIBLE: "Install a saltext-hotpath that suits this Salt and system, and restart.",
    parts.NO_KERNEL_LOCKS: "Put cachedir on a filesystem that has kernel locks, and restart.",
}
#: For the status files of another release, which store no kind or one that is unknown here.
_GENERIC_STAND_DOWN_FIX = "Remove the cause that the message names, and restart."


def daemon(opts: config.Opts, status: Status) -> Iterator[Finding]:
    """Check that a daemon runs, that its parts do, and that its requests are answered."""
    role, state, pid = (status["daemon"][key] for key in ("role", "state", "pid"))
    start = f"Start salt-{role}."
    if state == "dead":
        message = f"The {role} is dead: process {pid} ended without shutting down."
        yield Finding(SERIOUS, "daemon_dead", message, f"{start} Its log or dmesg may say why.")
    elif state == "unknown":
        message = f"This user may not read the {role}'s status."
        yield Finding(
            WARNING, "status_unreadable", message, f"Ask as root or as the {role}'s user."
        )
    elif state != "running" and (role != "minion" or opts.get("file_client") != "local"):
        yield Finding(WARNING, "daemon_not_running", f"The {role} is not running.", start)

    for part, entry in status["parts"].items():
        if entry["state"] == "stood down":
            yield Finding(
                SERIOUS,
                "part_stood_down",
                f"The {role}'s part {part} stood down, and stock Salt runs: {entry['reason']}.",
                _STAND_DOWN_FIXES.get(entry.get("kind"), _GENERIC_STAND_DOWN_FIX),
            )

    yield from _unreviewed_salt(role, status)

    client = status["client"]
    if client and client["timeouts"] >= max(3, client["requests"] / 10):
        yield Finding(
            WARNING,
            "requests_timing_out",
            f"{client['timeouts']} of the {role}'s {client['requests']} requests have timed out.",
            "Check the network, and run hotpath.doctor on the master.",
        )


def _unreviewed_salt(role: str, status: Status) -> Iterator[Finding]:
    by_part = {
        part: entry["unreviewed"]
        for part, entry in status["parts"].items()
        if "unreviewed" in entry
    }
    if by_part:
        names = sorted({name for of_part in by_part.values() for name in of_part})
        yield Finding(
            WARNING,
            "unreviewed_salt",
            f"The {role}'s Salt {status['versions']['salt']} has unreviewed code that we replace "
            f"or rely on in {', '.join(by_part)}: {', '.join(names)}.",
            "Install a saltext-hotpath that knows this Salt, and restart. Until then, a fix in "
            "that code applies only where the part is off or has stood down.",
        )


def beacons(status: Status) -> Iterator[Finding]:
    for name, beacon in status.get("beacons", {}).items():
        if beacon.get("stalled"):
            yield Finding(
                SERIOUS,
                "beacon_stalled",
                f"The beacon {name} is stalled: its thread makes no progress, and reports nothing.",
                "Look for a mount that hangs: the log names the path. Fix the mount, "
                "or take that path out of the beacon's config.",
            )
        if _is_within(_INCIDENT_WINDOW, beacon.get("last_restart")):
            yield Finding(
                WARNING,
                "beacon_restarted",
                f"The thread of the beacon {name} died or hung, and was replaced at "
                f"{beacon['last_restart']}. Changes may have been missed.",
                "The log has the cause. If that is a bug in saltext-hotpath, please report it.",
            )
        if "backlog" not in beacon:
            continue
        waiting = beacon["backlog"] + beacon.get("deferred", 0)
        if severity := usage_severity(waiting, beacon["backlog_limit"], warning=0.5, serious=0.9):
            yield Finding(
                severity,
                "beacon_backlog",
                f"The beacon {name} has {waiting} events waiting, of {beacon['backlog_limit']}.",
                "Check that the master takes events. Shorten the beacon's interval, or watch less.",
            )
        if _is_within(_INCIDENT_WINDOW, beacon["last_overflow"]):
            yield Finding(
                WARNING,
                "beacon_overflow",
                f"The beacon {name} lost events in an overflow at {beacon['last_overflow']}.",
                "The log has the cause. For a full queue, it says whether to raise "
                "hotpath_inotify_backlog or fs.inotify.max_queued_events."
                if "paths" in beacon
                else "Check that the master takes events.",
            )
        if _is_within(_LIMIT_HIT_WINDOW, beacon.get("last_limit_hit")):
            yield Finding(
                SERIOUS,
                "beacon_unwatched",
                f"The kernel refuses the beacon {name} its watches, so it misses changes.",
                "Raise the sysctl fs.inotify.max_user_watches or max_user_instances: "
                "the log says which.",
            )


def _is_within(seconds: int, shown_time: str | None) -> bool:
    return shown_time is not None and time.time() - unix_time(shown_time) < seconds


def remotes(status: Status) -> Iterator[Finding]:
    for remote in status["remotes"]:
        subject = f"The {remote['role']} remote {remote['url']}"
        if remote["failing_since"]:
            served = f"It serves {remote['commit']}." if remote["commit"] else "It serves nothing."
            yield Finding(
                SERIOUS,
                "remote_failing",
                f"{subject} has been failing since {remote['failing_since']}: "
                f"{str(remote['last_error']).rstrip('.')}. {served}",
                remote_advice.fix(remote),
            )
        elif (remote.get("signatures") or {}).get("refused"):
            continue  # `signature_checks` says why a ref is not served.
        elif remote["last_success"] and not remote["commit"] and remote["role"] != "gitfs":
            message = f"{subject} has no branch or tag {remote['ref']}, so it serves nothing."
            yield Finding(WARNING, "ref_missing", message, "Push that ref, or name another.")


def locks(status: Status) -> Iterator[Finding]:
    for lock in status["locks"]:
        subject = f"The {lock['type']} lock of the {lock['role']} remote {lock['remote']}"
        age, holder = lock["age_seconds"], lock["holder"]
        clear = f"salt-run cache.clear_git_lock {lock['role']} type={lock['type']}"
        if status["daemon"]["role"] != "master":
            clear = f"rm {shlex.quote(lock['path'])}"
        if holder == "manual":
            yield Finding(
                SERIOUS if age >= _OLD_LOCK_AGE else INFO,
                "manual_lock",
                f"{subject} was set as a manual lock {_format_duration(age)} ago, "
                "and stops its updates.",
                f"If it is no longer wanted, run: {clear}",
            )
        elif holder in ("dead", "blank") and age >= _OLD_LOCK_AGE:
            yield Finding(
                WARNING,
                "dead_lock",
                f"{subject} was left {_format_duration(age)} ago by a process that is gone.",
                f"The next update takes it over, if git_locks is on. Or run: {clear}",
            )
        elif age >= _OLD_LOCK_AGE:
            yield Finding(
                SERIOUS,
                "old_lock",
                f"{subject} has been held for {_format_duration(age)}, and stops its updates.",
                f"End process {lock['pid']}, which seems to hang."
                if holder == "running"
                else f"If its holder is gone, run: {clear}",
            )


def _format_duration(seconds: int) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit}"
    return f"{seconds} seconds"
