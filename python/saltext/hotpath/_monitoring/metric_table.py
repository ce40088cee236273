"""Declares each Prometheus metric, in groups that share their labels."""

from __future__ import annotations

from typing import NamedTuple


class Metric(NamedTuple):
    #: Without the prefix ``hotpath_``.
    name: str
    #: The key of its value in a section of the status. A list there is counted.
    key: str
    help: str
    is_histogram: bool = False

    @property
    def kind(self) -> str:
        if self.is_histogram:
            return "histogram"
        return "counter" if self.name.endswith("_total") else "gauge"


# fmt: off
DAEMON = (
    Metric("daemon_up", "up", "Whether the daemon runs."),
    Metric("daemon_start_time_seconds", "started", "When the daemon started."),
    Metric("daemon_last_seen_timestamp_seconds", "seen", "When the daemon was found running."),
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
    Metric("beacon_healthy", "is_healthy", "0 if it is invalid, raises or skips a path."),
    Metric("beacon_errors_total", "errors", "Times that the beacon raised an exception."),
    Metric("beacon_missing_paths", "missing_paths", "Configured paths that do not exist."),
)
REMOTE = (
    Metric("git_remote_failing", "failing", "Whether the last update failed."),
    Metric("git_remote_last_success_timestamp_seconds", "last_success", "The last good update."),
    Metric("git_remote_last_error_timestamp_seconds", "last_error_time", "The last failed update."),
    Metric("git_remote_update_duration_seconds", "duration_seconds", "The last update's duration."),
    Metric("git_remote_cache_bytes", "cache_bytes", "The size of the remote's cache."),
    Metric("git_remote_refused_refs", "refused_total", "Refs with no trusted signature."),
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
    Metric("broker_longest_run_seconds", "longest_run", "The age of the oldest running request."),
    Metric("broker_memory_bytes", "memory_bytes", "Requests and replies that are held."),
    Metric("broker_memory_limit_bytes", "memory_limit_bytes", "The limit on the broker's memory."),
    Metric("broker_disk_bytes", "disk_bytes", "Requests and replies that have moved to disk."),
    Metric("broker_overloaded", "overloaded", "Whether the broker is overloaded."),
    Metric("broker_requests_total", "requests_total", "Requests that were read."),
    Metric("broker_skipped_requests_total", "skipped_total", "Requests whose sender had gone."),
    Metric("broker_joined_retries_total", "joined_total", "Retries that shared an earlier render."),
    Metric("broker_refused_records_total", "records_refused_total", "Returns and events refused."),
    Metric("broker_lost_workers_total", "workers_lost_total", "Workers that went away."),
    Metric("broker_refused_connections_total", "connections_refused_total", "Connections cut off."),
    Metric("broker_unread_requests_total", "unread_total", "Requests that it could not read."),
)
COMMAND = (
    Metric("broker_command_wait_seconds", "wait_seconds", "Waits for a worker.", is_histogram=True),
    Metric("broker_command_run_seconds", "run_seconds", "Times in a worker.", is_histogram=True),
    Metric("broker_command_errors_total", "errors", "Requests that failed."),
    Metric("broker_command_queued_requests", "queued", "Requests that wait."),
    Metric("broker_command_running_requests", "running", "Requests that workers have now."),
)
PILLAR_CACHE = (
    Metric("pillar_cache_hits_total", "hits", "Look-ups that the cache answered."),
    Metric("pillar_cache_misses_total", "misses", "Look-ups that the cache could not answer."),
    Metric("pillar_cache_evictions_total", "evictions", "Entries dropped to stay within bounds."),
    Metric("pillar_cache_entries", "entries", "The cache's entries, in all workers."),
    Metric("pillar_cache_bytes", "bytes", "The cache's size, in all workers."),
)
EVENTS = (
    Metric("events_published_total", "published", "Events that have reached the master's bus."),
    Metric("events_written_directly_total", "written_directly", "Events sent without threads."),
    Metric("events_wait_seconds_total", "wait_seconds", "Time spent waiting for slow listeners."),
    Metric("events_listeners", "listeners", "Processes that listen on the bus."),
    Metric("events_slow_listeners", "slow_listeners", "Listeners that are behind."),
)
# fmt: on
