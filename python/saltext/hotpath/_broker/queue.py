"""Runs the native broker as the ``MWorkerQueue`` process, with settings from Salt's options."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from saltext.hotpath import _native, config
from saltext.hotpath._broker import addresses, report
from saltext.hotpath._broker.keys import Keys
from saltext.hotpath._broker.slow_requests import SlowRequests
from saltext.hotpath._core import compat, daemon, log_once, parts

log = logging.getLogger(__name__)

Pools = Mapping[str, Mapping[str, Any]]


class Settings(NamedTuple):
    """The settings of `_native.run_broker`. Each route's value is an index into `pools`."""

    clients: addresses.Address
    pools: list[addresses.Address]
    routes: dict[str, int]
    default_pool: int
    backlog: int
    #: The interval and the timeout.
    heartbeat_ms: tuple[int, int] | None
    #: The most bytes to hold in memory.
    memory: int
    keep_pillars_ms: int
    #: The most bytes to hold on disk.
    disk: int
    #: In order of preference: a folder is used only while those before it are full or unwritable.
    spool_folders: list[str]


def run(server: Any, pools: Pools | None) -> None:
    """Serve the request port of Salt's `server` until a signal ends the process."""
    opts = server.opts
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server._handle_signals)
    if opts.get("mworker_queue_niceness"):
        os.nice(opts["mworker_queue_niceness"])
    if pools:
        _mark_as_running(addresses.of_workers(opts, ""))
    settings = _settings(opts, pools)
    log.info("The request broker listens on %s, and for workers on %s", *settings[:2])
    keys = Keys(opts)
    times_folder = daemon.current.folder if daemon.current and parts.is_on("pillar", opts) else None
    slow = SlowRequests(config.SLOW_REQUEST_SECONDS.read(opts), times_folder)
    # Salt turns the pools off in this process's copy of the options, and the advice needs to know.
    opts = {**opts, "worker_pools_enabled": bool(pools)}
    with contextlib.suppress(KeyboardInterrupt, SystemExit):
        _native.run_broker(settings, keys, _warn, functools.partial(_report, opts, keys, slow))


def _warn(warning: str) -> None:
    log.warning("%s", warning)


def _report(
    opts: config.Opts, keys: Keys, slow: SlowRequests, statistics: report.Statistics
) -> None:
    try:
        statistics["unread_total"] = keys.read_failures.total
        statistics["unread_cause"] = keys.read_failures.latest_cause()
        slow.update(statistics, time.monotonic())
        report.report(opts, statistics)
    except Exception as error:
        log_once.error(f"The request broker cannot report its statistics: {error!r}")


def _settings(opts: config.Opts, pools: Pools | None) -> Settings:
    named = pools or {opts.get("pool_name", ""): {}}
    routes = {
        str(command): index
        for index, pool in enumerate(named.values())
        for command in pool.get("commands", ())
    }
    keep = config.BROKER_KEEP_PILLAR_SECONDS.read(opts)
    # The broker learns that a key was deleted only from the key's file. With another key store, a
    # cached pillar could outlive its key.
    if opts.get("keys.cache_driver") not in (None, "localfs_key"):
        keep = 0
    ttl = opts.get("request_server_ttl") or 0
    megabytes = config.BROKER_MEMORY_MB.read(opts)
    return Settings(
        clients=addresses.of_clients(opts),
        pools=[addresses.of_workers(opts, name) for name in named],
        default_pool=routes.pop("*", 0),
        routes=routes,
        backlog=min(config.whole_number(opts, "zmq_backlog", 1000, minimum=0), 2**31 - 1),
        heartbeat_ms=_heartbeat(opts, by_default=bool(pools)),
        memory=min(megabytes << 20, 2**60),
        keep_pillars_ms=int(1000 * (min(keep, ttl) if ttl > 0 else keep)),
        disk=min(config.BROKER_DISK_MB.read(opts) << 20, 2**60),
        spool_folders=[opts["cachedir"], os.environ.get("TMPDIR") or "/var/tmp"],
    )


def _heartbeat(opts: config.Opts, *, by_default: bool) -> tuple[int, int] | None:
    default_interval, default_timeout = compat.default_zmq_heartbeat()
    interval = default_interval if by_default else 0
    interval = config.whole_number(opts, "zmq_heartbeat_ivl", interval, minimum=0)
    timeout = config.whole_number(opts, "zmq_heartbeat_timeout", default_timeout, minimum=0)
    return (interval, timeout or interval) if interval else None


def _mark_as_running(address: addresses.Address) -> None:
    """Create a plain file at the path that the workers' socket has on a master without pools.

    salt-api takes that path's existence as the sign that the master is running.
    """
    if isinstance(address, str):
        try:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(address)
            os.close(os.open(address, os.O_CREAT | os.O_WRONLY, 0o600))
        except OSError as error:
            log.error("The request broker cannot make its marker file: %s", error)
