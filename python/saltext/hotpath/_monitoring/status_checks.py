"""The doctor's checks of what the status says."""

from __future__ import annotations

import shlex
import time
from collections.abc import Iterator

import salt.config

from saltext.hotpath import config
from saltext.hotpath._monitoring.finding import INFO, SERIOUS, WARNING, Finding, nearness
from saltext.hotpath._monitoring.report import Status, unix_time

#: Seconds after which a lock has been forgotten, or its holder hangs.
_OLD_LOCK = 3600
#: For how many seconds an overflow or a restart is news.
_RECENT_OVERFLOW = 3600
#: A beacon asks the kernel again in each tick.
_RECENT_REFUSAL = 60


def daemon(opts: config.Opts, status: Status) -> Iterator[Finding]:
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

    for part, it in status["parts"].items():
        if it["state"] == "stood down":
            yield Finding(
                SERIOUS,
                "part_stood_down",
                f"The {role}'s part {part} stood down, and stock Salt runs: {it['reason']}.",
                "Put cachedir on a filesystem that has kernel locks, and restart."
                if "kernel locks" in it["reason"]
                else "Install a saltext-hotpath that suits this Salt and system, and restart.",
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
    parts = {part: it["unreviewed"] for part, it in status["parts"].items() if "unreviewed" in it}
    if parts:
        names = sorted({name for some in parts.values() for name in some})
        yield Finding(
            WARNING,
            "unreviewed_salt",
            f"The {role}'s Salt {status['versions']['salt']} has unreviewed code that we replace "
            f"or rely on in {', '.join(parts)}: {', '.join(names)}.",
            "Install a saltext-hotpath that knows this Salt, and restart. Until then, a fix in "
            "that code applies only where the part is off or has stood down.",
        )


def beacons(status: Status) -> Iterator[Finding]:
    for name, it in status.get("beacons", {}).items():
        if it.get("stalled"):
            yield Finding(
                SERIOUS,
                "beacon_stalled",
                f"The beacon {name} is stalled: its thread makes no progress, and reports nothing.",
                "Look for a mount that hangs: the log names the path. Mend the mount, "
                "or take that path out of the beacon's config.",
            )
        if _is_within(_RECENT_OVERFLOW, it.get("last_restart")):
            yield Finding(
                WARNING,
                "beacon_restarted",
                f"The thread of the beacon {name} died or hung, and was replaced at "
                f"{it['last_restart']}. Changes may have been missed.",
                "The log has the cause. If that is a bug in saltext-hotpath, please report it.",
            )
        waiting = it["backlog"] + it.get("deferred", 0)
        if severity := nearness(waiting, it["backlog_limit"], warning=0.5, serious=0.9):
            yield Finding(
                severity,
                "beacon_backlog",
                f"The beacon {name} has {waiting} events waiting, of {it['backlog_limit']}.",
                "Check that the master takes events. Shorten the beacon's interval, or watch less.",
            )
        if _is_within(_RECENT_OVERFLOW, it["last_overflow"]):
            yield Finding(
                WARNING,
                "beacon_overflow",
                f"The beacon {name} lost events in an overflow at {it['last_overflow']}.",
                "The log has the cause. For a full queue, it says whether to raise "
                "hotpath_inotify_backlog or fs.inotify.max_queued_events."
                if "paths" in it
                else "Check that the master takes events.",
            )
        if _is_within(_RECENT_REFUSAL, it.get("last_limit_hit")):
            yield Finding(
                SERIOUS,
                "beacon_unwatched",
                f"The kernel refuses the beacon {name} its watches, so it misses changes.",
                "Raise the sysctl fs.inotify.max_user_watches or max_user_instances: "
                "the log says which.",
            )


def _is_within(seconds: int, moment: str | None) -> bool:
    return moment is not None and time.time() - unix_time(moment) < seconds


def remotes(status: Status) -> Iterator[Finding]:
    for it in status["remotes"]:
        remote = f"The {it['role']} remote {it['url']}"
        if it["failing_since"]:
            served = f"It serves {it['commit']}." if it["commit"] else "It serves nothing."
            yield Finding(
                SERIOUS,
                "remote_failing",
                f"{remote} has been failing since {it['failing_since']}: "
                f"{str(it['last_error']).rstrip('.')}. {served}",
                "Check its URL, its credentials and the network. The next update tries again.",
            )
        elif it["last_success"] and not it["commit"] and it["role"] != "gitfs":
            message = f"{remote} has no branch or tag {it['ref']}, so it serves nothing."
            yield Finding(WARNING, "ref_missing", message, "Push that ref, or name another.")


def locks(status: Status) -> Iterator[Finding]:
    for it in status["locks"]:
        lock = f"The {it['type']} lock of the {it['role']} remote {it['remote']}"
        age, holder = it["age_seconds"], it["holder"]
        clear = f"salt-run cache.clear_git_lock {it['role']} type={it['type']}"
        if status["daemon"]["role"] != "master":
            clear = f"rm {shlex.quote(it['path'])}"
        if holder == "manual":
            yield Finding(
                SERIOUS if age >= _OLD_LOCK else INFO,
                "manual_lock",
                f"{lock} was set as a manual lock {_span(age)} ago, and stops its updates.",
                f"If it is no longer wanted, run: {clear}",
            )
        elif holder in ("dead", "blank") and age >= _OLD_LOCK:
            yield Finding(
                WARNING,
                "dead_lock",
                f"{lock} was left {_span(age)} ago by a process that is gone.",
                f"The next update takes it over, if git_locks is on. Or run: {clear}",
            )
        elif age >= _OLD_LOCK:
            yield Finding(
                SERIOUS,
                "old_lock",
                f"{lock} has been held for {_span(age)}, and stops its updates.",
                f"End process {it['pid']}, which seems to hang."
                if holder == "running"
                else f"If its holder is gone, run: {clear}",
            )


def _span(seconds: int) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size} {unit}"
    return f"{seconds} seconds"


def broker(opts: config.Opts, status: Status) -> Iterator[Finding]:
    it = status.get("broker")
    if not it:
        return
    if it["state"] != "running":
        yield Finding(
            SERIOUS,
            "broker_down",
            f"The request broker, process {it['pid']}, is {it['state']}: no request is answered.",
            "Restart salt-master, unless it has replaced the process within half a minute.",
        )
        return
    relieve = "Raise worker_threads, make the pillar faster, or spread the minions' requests out."
    # The timeout is the minions'. Unless the master's config has it too, we assume the default.
    key = "request_channel_timeout"
    timeout = config.whole_number(
        opts, key, salt.config.DEFAULT_MINION_OPTS.get(key, 60), minimum=1
    )
    wait = it["recent_wait_seconds"]
    if severity := nearness(wait, timeout, warning=0.5, serious=0.8):
        message = f"Requests wait in the queue for up to {wait:.0f} s, and time out at {timeout} s."
        yield Finding(severity, "queue_wait", message, relieve)
    if it["overloaded"]:
        message = f"The request broker is overloaded: {it['queued']} requests wait."
        yield Finding(WARNING, "broker_overloaded", message, relieve)
    if it["records_refused_total"]:
        yield Finding(
            WARNING,
            "records_lost",
            f"Workers have refused {it['records_refused_total']} returns or events.",
            "The master's log has the cause. " + relieve,
        )
    if nearness(it["memory_bytes"], it["memory_limit_bytes"]):
        yield Finding(
            WARNING,
            "broker_memory",
            f"The request broker holds {it['memory_bytes'] >> 20} MiB, "
            f"of {it['memory_limit_bytes'] >> 20}.",
            "Raise hotpath_broker_memory_mb, and restart the master.",
        )
