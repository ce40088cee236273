"""Differences between Salt's versions, each detected by feature and not by version number."""

from __future__ import annotations

import functools
import importlib
import inspect
from typing import Any


@functools.cache
def runs_on_asyncio() -> bool:
    """Return whether Salt's transports run on asyncio, and not on 3006's own copy of Tornado 4."""
    import salt.transport.base

    return inspect.iscoroutinefunction(salt.transport.base.RequestClient.send)


def tornado(module: str) -> Any:
    """Return a module, such as ``gen``, of the Tornado that Salt uses."""
    package = "tornado" if runs_on_asyncio() else "salt.ext.tornado"
    return importlib.import_module(f"{package}.{module}")


def request_server_uses_asyncio(server: Any) -> bool:
    """Return whether a ``RequestServer`` handles a message in an ``async`` method."""
    return inspect.iscoroutinefunction(server.handle_message)


def has_session_keys() -> bool:
    """Return whether the master gives each minion a session key of its own."""
    import salt.channel.server

    return hasattr(salt.channel.server.ReqServerChannel, "session_key")


def can_derive_session_keys() -> bool:
    """Return whether a cluster's masters can derive session keys instead of storing them."""
    import salt.crypt

    return hasattr(salt.crypt.Crypticle, "derive_session_key")


def default_zmq_heartbeat() -> tuple[int, int]:
    """Return stock's heartbeat interval and timeout in ms. The interval is 0 if it has none."""
    import salt.transport.zeromq

    stock = vars(salt.transport.zeromq)
    interval = stock.get("_DEFAULT_ZMQ_HEARTBEAT_IVL", 0)
    return interval, stock.get("_DEFAULT_ZMQ_HEARTBEAT_TIMEOUT", 30_000)


def is_masters_bus(bus: Any) -> bool:
    """Return whether a ``SaltEvent`` is for a master's event bus. 3006 has only its address."""
    if hasattr(bus, "node"):
        return bool(bus.node == "master")
    address = str(getattr(bus, "pulluri", ""))
    is_masters_port = address == str(bus.opts.get("tcp_master_pull_port"))
    return is_masters_port or address.endswith("/master_event_pull.ipc")


def event_pusher_method() -> str:
    """Return the name of the method with which a ``SaltEvent``'s pusher writes an event."""
    return "publish" if runs_on_asyncio() else "send"


def event_pusher_stream(pusher: Any) -> Any:
    """Return the Tornado stream of a ``SaltEvent``'s pusher, or None if it has none now."""
    return getattr(getattr(pusher, "pub_sock", pusher), "stream", None)


def can_read_events_directly(bus: Any) -> bool:
    """Return whether a ``SaltEvent`` blocks, and has the subscriber that Salt 3008 brought."""
    client = getattr(bus.subscriber, "obj", None) if bus._run_io_loop_sync else None
    stream = getattr(client, "_stream", None)
    return hasattr(client, "_read_task") and hasattr(stream, "_read_buffer_size")


def git_machine_id(provider: Any) -> str | None:
    """Return the machine id that a provider writes into its locks, from 3006.9 and 3007.2 on."""
    return str(provider.mach_id) if hasattr(provider, "mach_id") else None


def git_lock_set_message(provider: Any, lock_type: str) -> str:
    """Return the line that ``fileserver.lock`` prints for a remote."""
    machine_id = git_machine_id(provider)
    where = "" if machine_id is None else f" on machine_id '{machine_id}'"
    return f"Set {lock_type} lock for {provider.role} remote '{provider.id}'{where}"


@functools.cache
def gitfs_links_may_leave_root() -> bool:
    """Return whether gitfs serves a symlink to a file outside ``root``.

    Stock resolves a symlink with ``salt.utils.path.join``, which drops a leading ``..`` from Salt
    3008.6 on.
    """
    import salt.utils.path

    return bool(salt.utils.path.join("root", "../file", use_posixpath=True) == "file")


def fixed_git_options(role: str) -> dict[str, tuple[str, ...]]:
    """Return the per-remote options that a git role's constructor sets, whatever it is passed.

    The keys are the constructor's argument names. Before Salt 3008.7 the result is empty.
    """
    import salt.utils.gitfs

    prefix, stock = role.removeprefix("git_"), vars(salt.utils.gitfs)
    arguments = ("per_remote_overrides", "per_remote_only", "global_only")
    constants = {argument: f"{prefix}_{argument}".upper() for argument in arguments}
    return {argument: tuple(stock[name]) for argument, name in constants.items() if name in stock}


def closes_beacons_on_refresh() -> bool:
    """Return whether Salt closes the beacons of the minion's config when it reloads them."""
    import salt.beacons

    return hasattr(salt.beacons.Beacon, "close_beacons")


def reclaims_some_git_locks() -> bool:
    """Return whether Salt removes a git lock when its holder ends in some orderly ways."""
    import salt.utils.gitfs

    return hasattr(salt.utils.gitfs, "gitfs_finalize_cleanup")
