"""Renders the status in Prometheus's text exposition format, also as a node_exporter textfile."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from saltext.hotpath import config
from saltext.hotpath._core import store
from saltext.hotpath._monitoring import metric_table as table
from saltext.hotpath._monitoring import report
from saltext.hotpath._monitoring.metric_table import Metric
from saltext.hotpath._monitoring.report import Status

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
    series: dict[Metric, dict[str, Any]] = {}
    for daemon in report.daemon_sections(status):
        # These labels tell apart the series of several daemons on one host.
        common = {"daemon": daemon["daemon"]["role"], "id": salt_id}
        for metrics, labels, values in _groups(daemon):
            shown = ",".join(
                f'{key}="{_escape(label)}"' for key, label in {**common, **labels}.items()
            )
            for metric in metrics:
                if (value := values.get(metric.key)) is not None:
                    series.setdefault(metric, {})[shown] = value
    lines = []
    for metric, samples in series.items():
        name = f"hotpath_{metric.name}"
        lines += [f"# HELP {name} {metric.help}", f"# TYPE {name} {metric.kind}"]
        for shown, value in samples.items():
            lines += (_histogram if metric.is_histogram else _sample)(name, shown, value)
    return "".join(f"{line}\n" for line in lines)


def _sample(name: str, labels: str, value: str | list[object] | float) -> Iterator[str]:
    if isinstance(value, str):
        value = report.unix_time(value)
    # Adding 0 turns a boolean into a number.
    yield f"{name}{{{labels}}} {len(value) if isinstance(value, list) else value + 0}"


def _histogram(name: str, labels: str, histogram: Status) -> Iterator[str]:
    for bound, count in (
        *zip(histogram["bounds"], histogram["buckets"]),
        ("+Inf", histogram["count"]),
    ):
        yield f'{name}_bucket{{{labels},le="{bound}"}} {count}'
    yield f"{name}_sum{{{labels}}} {histogram['sum']}"
    yield f"{name}_count{{{labels}}} {histogram['count']}"


def _groups(status: Status) -> Iterator[Group]:
    versions, is_up = status["versions"], status["daemon"]["state"] == "running"
    times = {"started": status["daemon"]["started"], "seen": int(time.time())} if is_up else {}
    yield table.DAEMON, {}, {"up": is_up, **times}
    yield (
        table.BUILD,
        {"version": versions["hotpath"], "salt_version": versions["salt"]},
        {"one": 1},
    )
    for library, version in versions["libraries"].items():
        yield table.LIBRARY, {"library": library, "version": version}, {"one": 1}
    for part, entry in status["parts"].items():
        for state in ("on", "off", "stood down"):
            labels = {"part": part, "state": state.replace(" ", "_")}
            yield table.PART, labels, {"is_current": entry["state"] == state}
        yield table.PART_WORK, {"part": part}, {"unreviewed": [], **entry}
    yield table.CLIENT, {}, status["client"]
    for name, beacon in status.get("beacons", {}).items():
        has_fault = any(beacon.get(key) for key in ("invalid", "error", "skipped_paths"))
        is_healthy = not (has_fault and beacon.get("enabled", True))
        yield table.BEACON, {"beacon": name}, {**beacon, "is_healthy": is_healthy}
    seen: Counter[object] = Counter()
    for remote in status.get("remotes", ()):
        labels = {
            "role": remote["role"],
            "remote": remote["url"],
            "name": remote["name"],
            "ref": remote["ref"],
        }
        is_failing = remote["failing_since"] is not None
        values = {**remote, **(remote.get("signatures") or {}), "failing": is_failing}
        yield table.REMOTE, _numbered(labels, seen), values
    for lock in status.get("locks", ()):
        labels = {key: lock[key] for key in ("role", "remote", "type", "holder", "path")}
        yield table.LOCK, _numbered(labels, seen), lock
    if broker := status.get("broker"):
        yield from _broker_groups(broker)
    for name, cache in status.get("pillar", {}).get("caches", {}).items():
        yield table.PILLAR_CACHE, {"cache": name}, cache
    yield table.EVENTS, {}, status.get("events", {})


def _broker_groups(broker: Status) -> Iterator[Group]:
    """A daemon of an earlier release reports no commands. No label names a minion."""
    values = {**broker, "up": broker["state"] == "running"}
    if "running" in broker:
        values["longest_run"] = max((one["seconds"] for one in broker["running"]), default=0)
    yield table.BROKER, {}, values

    commands, queue = broker.get("commands", {}), broker.get("queue", {})
    running = Counter(one["command"] for one in broker.get("running", ()))
    for command in sorted({*commands, *queue}):
        values = {"queued": queue.get(command, {}).get("count", 0), "running": running[command]}
        if stats := commands.get(command):
            shared = {"bounds": broker["histogram_bounds_seconds"], "count": stats["count"]}
            values["errors"] = stats["errors"]
            values.update(
                {key: {**stats[key], **shared} for key in ("wait_seconds", "run_seconds")}
            )
        yield table.COMMAND, {"command": command}, values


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
