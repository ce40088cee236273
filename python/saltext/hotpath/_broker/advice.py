"""What an operator can do about a command that takes too much of the workers' time."""

from __future__ import annotations

import os
from collections.abc import Sequence

from saltext.hotpath import config
from saltext.hotpath._core import pillar_times
from saltext.hotpath._core.pillar_times import TimedStep

#: Advice, by the commands that it is for.
_BY_COMMANDS = {
    "_auth": (
        "Spread the sign-ins out with the minions' random_reauth_delay and acceptance_wait_time, "
        "and look for minions whose keys are not accepted."
    ),
    "_return _syndic_return pub_ret": (
        "Check the job cache: the disk of cachedir, or the returner in master_job_cache. Run large "
        "jobs with --batch-size, and give scheduled jobs a splay."
    ),
    "_minion_event _handle_minion_event": (
        "Look for a beacon or an event.send that fires too often, with salt-run state.event."
    ),
    "_serve_file _file_find _file_hash _file_hash_and_stat": (
        "Check the storage behind fileserver_backend. Serve large files over HTTP, and run large "
        "highstates with --batch-size."
    ),
    "_file_list _file_list_emptydirs _dir_list _symlink_list _file_envs": (
        "Raise fileserver_list_cache_time, and serve fewer files or saltenvs."
    ),
    "_file_recv": "Check the disk of cachedir, and use cp.push for fewer or smaller files.",
    "_mine _mine_get _mine_delete _mine_flush": (
        "Raise the minions' mine_interval, and narrow the targets of mine.get."
    ),
    "_master_tops": "Make the programs or services in master_tops faster.",
    "minion_runner minion_pub minion_publish": (
        "A worker waits for each job that a minion starts through peer or peer_run. Start long "
        "ones from a reactor instead."
    ),
    "publish runner wheel mk_token get_token": (
        "Check the scripts and salt-api clients that start jobs, the backend in external_auth, and "
        "the job cache."
    ),
    "other unreadable": (
        "These come from minions with an old key, or from clients that are not minions. If they go "
        "on, let only minions reach ret_port."
    ),
}
_BY_COMMAND = {name: text for names, text in _BY_COMMANDS.items() for name in names.split()}

_BY_STEP = {
    "ext_pillar": "Make {} faster: check the service or program that it asks, and set a timeout.",
    "decrypt": "Make {} faster: check the gpg agent, or decrypt fewer values.",
    "setup": (
        "Look for a custom module that is slow to load, a slow disk under pillar_roots, or a slow "
        "minion data cache. A worker's first pillar always takes longer."
    ),
    "other": "Shorten the pillar's top file, or make its data smaller.",
}
_FOR_TEMPLATE = "Make {} faster: look for long loops, large data, and calls such as cmd.run."


def for_command(opts: config.Opts, command: str, steps: Sequence[TimedStep] = ()) -> str:
    if command != "_pillar":
        return _BY_COMMAND.get(command, "Look in the master's log for errors of that command.")
    if steps:
        return for_step(steps[0])
    if "pillar" not in config.choice(opts).parts:
        return (
            "Turn on the hotpath part pillar, which makes compiles faster, and names the SLS file "
            "or ext_pillar that a slow one spends its time in."
        )
    return (
        "Refresh fewer pillars at once: use --batch-size, and give schedules a splay. To see where "
        "a compile's time goes, set hotpath_slow_request_seconds below that time."
    )


def for_step(step: TimedStep) -> str:
    return _BY_STEP.get(step["kind"], _FOR_TEMPLATE).format(pillar_times.describe(step))


def on_workers(opts: config.Opts) -> str:
    """Say when more workers help, and which setting adds them on this master."""
    # If the config has no pools, Salt makes one from worker_threads.
    counts = [pool.get("worker_count") for pool in _pools(opts)]
    has_own_pools = counts not in ([], [opts.get("worker_threads")])
    setting = "worker_count in worker_pools" if has_own_pools else "worker_threads"
    cores, load = len(os.sched_getaffinity(0)), os.getloadavg()[0]
    return (
        f"Raising {setting} helps only while the master has idle cores: it has {cores}, and a load "
        f"of {load:.1f}."
    )


def on_pools(opts: config.Opts, command: str) -> str:
    """Return a sentence, after a space, if a pool for `command` would let other requests go on."""
    pools = _pools(opts)
    is_routed = any(command in pool.get("commands", ()) for pool in pools)
    if not pools or is_routed or command in ("other", "unreadable"):
        return ""
    return f" To keep other requests moving, give {command} a pool of its own in worker_pools."


def _pools(opts: config.Opts) -> list[config.Opts]:
    """Return the worker pools. A Salt before 3008 has none."""
    return (
        list((opts.get("worker_pools") or {}).values()) if opts.get("worker_pools_enabled") else []
    )
