"""Renders the status in Prometheus's text exposition format, also as a node_exporter textfile."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from saltext.hotpath import config
from saltext.hotpath._core import store
from saltext.hotpath._monitoring import report
from saltext.hotpath._monitoring.report import Status


class Metric(NamedTuple):
    """A counter's name ends in ``_total``. Every other metric is a gauge."""

    name: str
    #: The key of its value in a section of the status.
    key: str
    help: str


# fmt: off
DAEMON = (
    Metric("daemon_up", "up", "Whether the daemon runs."),
    Metric("daemon_start_time_seconds", "started", "When the daemon started."),
)
BUILD = (Metric("build_info", "one", "The versions of saltext-hotpath and of Salt."),)
LIBRARY = (Metric("library_info", "one", "The version of a bundled library."),)
PART = (Metric("part_state", "is_current", "Whether the part is in this state."),)
PART_WORK = (
    Metric("part_serving", "serving", "Whether the part is on and has work in this daemon."),
    Metric("part_unreviewed_definitions", "unreviewed", "Unreviewed Salt definitions in use."),
)
CLIENT = (
    Metric("client_requests_total", "requests", "Requests made by the daemon and its jobs."),
    Metric("client_replies_total", "replies", "Requests that were answered."),
    Metric("client_timeouts_total", "timeouts", "Requests that timed out."),
    Metric("client_reconnects_total", "reconnects", "Reconnections to the master."),
)
BEACON = (
    Metric("beacon_enabled", "enabled", "Whether the beacon is enabled."),
    Metric("beacon_watches", "watches", "The beacon's inotify watches."),
    Metric("beacon_watch_limit", "watch_limit", "The kernel's limit on one user's watches."),
    Metric("beacon_backlog_events", "backlog", "Events that wait to be sent."),
    Metric("beacon_backlog_limit_events", "backlog_limit", "The most events that may wait."),
    Metric("beacon_deferred_changes", "deferred", "Changes that found no room in the backlog."),
    Metric("beacon_events_sent_total", "events_sent", "Events handed to Salt."),
    Metric("beacon_overflows_total", "overflows", "Times that events were lost."),
    Metric("beacon_limit_hits_total", "limit_hits", "Watches or instances that were refused."),
    Metric("beacon_stalled", "stalled", "Whether the beacon's thread makes no progress."),
    Metric("beacon_restarts_total", "restarts", "Times that the beacon's thread was replaced."),
)
REMOTE = (
    Metric("git_remote_failing", "failing", "Whether the last update failed."),
    Metric("git_remote_last_success_timestamp_seconds", "last_success", "The last good update."),
    Metric("git_remote_last_error_timestamp_seconds", "last_error_time", "The last failed update."),
    Metric("git_remote_update_duration_seconds", "duration_seconds", "The last update's duration."),
    Metric("git_remote_cache_bytes", "cache_bytes", "The size of the remote's cache."),
)
LOCK = (Metric("git_lock_age_seconds", "age_seconds", "How long ago a git lock was taken."),)
BROKER = (
    Metric("broker_up", "up", "Whether the request broker runs."),
    Metric("broker_peers", "peers", "Connections to the request port."),
    Metric("broker_workers", "workers", "Workers that are connected."),
    Metric("broker_busy_workers", "busy_workers", "Workers that have a request."),
    Metric("broker_queued_requests", "queued", "Requests that wait."),
    Metric("broker_oldest_wait_seconds", "oldest_wait_seconds", "The oldest request's wait."),
    Metric("broker_recent_wait_seconds", "recent_wait_seconds", "The last minute's longest wait."),
    Metric("broker_memory_bytes", "memory_bytes", "Requests and replies that are held."),
    Metric("broker_memory_limit_bytes", "memory_limit_bytes", "The limit on the broker's memory."),
    Metric("broker_overloaded", "overloaded", "Whether the broker is overloaded."),
    Metric("broker_requests_total", "requests_total", "Requests that were read."),
    Metric("broker_skipped_requests_total", "skipped_total", "Requests whose sender had gone."),
    Metric("broker_joined_retries_total", "joined_total", "Retries that shared an earlier render."),
    Metric("broker_refused_records_total", "records_refused_total", "Returns and events refused."),
    Metric("broker_lost_workers_total", "workers_lost_total", "Workers that went away."),
    Metric("broker_refused_connections_total", "connections_refused_total", "Connections cut off."),
)
# fmt: on

Labels = Mapping[str, object]
#: Metrics that share their labels, those labels, and the section of the status with the values.
Group = tuple[tuple[Metric, ...], Labels, Status]

_ESCAPES = {"\\": r"\\", '"': r"\"", "\n": r"\n"}


class TextfileError(Exception):
    """The textfile cannot be written. The message is meant for the operator."""


def export(opts: config.Opts, textfile: object) -> str:
    """Return the metrics as text. With a `textfile`, write them there and return a confirmation."""
    text = render(report.status(opts), opts.get("id"))
    if textfile is None:
        return text
    path = Path(str(textfile))
    # The collector reads only *.prom. The rule also stops a caller who may only ask for metrics
    # from overwriting any other file.
    if not path.is_absolute() or path.suffix != ".prom":
        raise TextfileError(f"textfile must be a full path that ends in .prom, not {textfile!r}")
    try:
        store.replace(path, text, mode=0o644)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise TextfileError(f"Cannot write {textfile!r}: {cause}") from error
    return f"Wrote {path}"


def render(status: Status, salt_id: object) -> str:
    series: dict[Metric, dict[str, float]] = {}
    for daemon in report.daemon_sections(status):
        # These labels tell apart the series of several daemons on one host.
        common = {"daemon": daemon["daemon"]["role"], "id": salt_id}
        for metrics, labels, values in _groups(daemon):
            shown = ",".join(
                f'{key}="{_escape(label)}"' for key, label in {**common, **labels}.items()
            )
            for metric in metrics:
                if (value := values.get(metric.key)) is not None:
                    # Adding 0 turns a boolean into a number.
                    number = report.unix_time(value) if isinstance(value, str) else value + 0
                    series.setdefault(metric, {})[shown] = number
    lines = []
    for metric, samples in series.items():
        name = f"hotpath_{metric.name}"
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {name} {metric.help}", f"# TYPE {name} {kind}"]
        lines += [f"{name}{{{labels}}} {number}" for labels, number in samples.items()]
    return "".join(f"{line}\n" for line in lines)


def _groups(status: Status) -> Iterator[Group]:
    versions, is_up = status["versions"], status["daemon"]["state"] == "running"
    yield DAEMON, {}, {"up": is_up, "started": status["daemon"]["started"] if is_up else None}
    yield BUILD, {"version": versions["hotpath"], "salt_version": versions["salt"]}, {"one": 1}
    for library, version in versions["libraries"].items():
        yield LIBRARY, {"library": library, "version": version}, {"one": 1}
    for part, entry in status["parts"].items():
        for state in ("on", "off", "stood down"):
            labels = {"part": part, "state": state.replace(" ", "_")}
            yield PART, labels, {"is_current": entry["state"] == state}
        yield PART_WORK, {"part": part}, {**entry, "unreviewed": len(entry.get("unreviewed", ()))}
    yield CLIENT, {}, status["client"]
    for name, beacon in status.get("beacons", {}).items():
        yield BEACON, {"beacon": name}, beacon
    seen: Counter[object] = Counter()
    for remote in status.get("remotes", ()):
        labels = {
            "role": remote["role"],
            "remote": remote["url"],
            "name": remote["name"],
            "ref": remote["ref"],
        }
        values = {**remote, "failing": remote["failing_since"] is not None}
        yield REMOTE, _numbered(labels, seen), values
    for lock in status.get("locks", ()):
        labels = {key: lock[key] for key in ("role", "remote", "type", "holder", "path")}
        yield LOCK, _numbered(labels, seen), lock
    if broker := status.get("broker"):
        yield BROKER, {}, {**broker, "up": broker["state"] == "running"}


def _numbered(labels: Labels, seen: Counter[object]) -> Labels:
    """Number equal label sets, as when two remotes differ only in a redacted secret."""
    key = tuple(labels.items())
    seen[key] += 1
    return labels if seen[key] == 1 else {**labels, "remote": f"{labels['remote']} ({seen[key]})"}


def _escape(value: object) -> str:
    """Escape a label's value. A control character that the format cannot escape is spelt out."""
    return re.sub(
        r'[\\"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]',
        lambda found: _ESCAPES.get(found[0]) or rf"\\u{ord(found[0]):04x}",
        "" if value is None else str(value),
    )
