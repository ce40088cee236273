"""What an operator sees: the status, the doctor's findings, the metrics and the alerts.

A daemon writes status files through `recorder`. Any process can find them through `daemon_info`.
`report` builds the status from them, which `doctor` checks and `metrics` renders. This package
imports the parts, and no part imports it. See ``docs/internals/monitoring.md``.

This module describes the state of each part in the current process. Every daemon imports it.
"""

from __future__ import annotations

from typing import Any

from saltext.hotpath import _git, config
from saltext.hotpath._core import parts
from saltext.hotpath._git import selection

#: One entry of the status's ``parts``. Until `report.status` removes it, the entry of a part that
#: stood down also has the ``kind`` of its reason.
PartState = dict[str, Any]
PartStates = dict[str, PartState]


def requested_parts(opts: config.Opts) -> frozenset[str]:
    """Return the parts that `opts` turns on, by the ``hotpath`` key or by a ``*_provider`` key."""
    is_named = any(_git.is_named(role, opts) for role in _git.ROLES)
    return config.parse(opts.get("hotpath")).parts | ({_git.PART} if is_named else set())


def check_parts(opts: config.Opts, daemon_role: str | None = None) -> PartStates:
    """Like `known_states`, but first run every check that could make a part stand down."""
    requested = sorted(requested_parts(opts))
    for part in (*requested, parts.MONITORING) if requested else ():
        parts.seam_checker.import_seams(part)
    for role in _git.ROLES:
        # As a side effect, this tests whether the cache's filesystem supports locks.
        selection.serves(role, opts)
    for part in requested:
        parts.review_again(part, opts)
    return known_states(opts, daemon_role)


def known_states(opts: config.Opts, daemon_role: str | None = None) -> PartStates:
    """Describe each part as far as this process knows. In a command, `daemon_role` is None."""
    requested = requested_parts(opts)
    states = {
        part: _requested_state(part, daemon_role, opts) if part in requested else _off_state()
        for part in config.PARTS
    }
    if requested and (reason := parts.obstacle(parts.MONITORING)):
        states[parts.MONITORING] = stood_down_state(reason, parts.obstacle_kind(parts.MONITORING))
    return states


def on_state(part: str, daemon_role: str | None, opts: config.Opts) -> PartState:
    """Describe a part that is on, and say whether it has any work."""
    reason = _idle_reason(part, daemon_role, opts)
    state = {"state": "on", "serving": not reason, **({"reason": reason} if reason else {})}
    if part == _git.PART and (left := _left_to_stock(daemon_role, opts)):
        state["left_to_stock"] = left
    return state


def stood_down_state(reason: str, kind: str | None) -> PartState:
    """`kind` is None if it comes from a status file of a release that did not store one."""
    return {"state": "stood down", "serving": False, "reason": reason, "kind": kind}


def _off_state() -> PartState:
    return {"state": "off", "serving": False, "reason": "the hotpath setting does not turn it on"}


def _requested_state(part: str, daemon_role: str | None, opts: config.Opts) -> PartState:
    state = {} if parts.obstacle(part, opts) else on_state(part, daemon_role, opts)
    # Ask again: finding out whether a git part has work can make that part stand down.
    if reason := parts.obstacle(part, opts):
        state = stood_down_state(reason, parts.obstacle_kind(part))
    names = parts.unreviewed(part)
    return {**state, "unreviewed": names} if names else state


def _idle_reason(part: str, daemon_role: str | None, opts: config.Opts) -> str | None:
    """Return why a part that is on has no work in this program, or None if it has some."""
    role = daemon_role or opts.get("__role") or "minion"
    if part == "beacons" and role != "minion":
        return f"only a minion runs beacons, and this is a {role}"
    if part == "request_broker":
        if role != "master":
            return f"only a master has a request port, and this is a {role}"
        # A master also listens on each transport in transport_opts.
        return None if "zeromq" in (opts.get("transport_opts") or ()) else _other_transport(opts)
    if part == "pillar" and role != "master":
        return f"only a master compiles pillars for minions, and this is a {role}"
    if part == "events" and role != "master":
        return f"only a master fires its minions' events, and this is a {role}"
    if part == "request_client":
        is_masterless = role == "minion" and _has_no_master(opts, is_daemon=daemon_role is not None)
        return "this minion has no master" if is_masterless else _other_transport(opts)
    if part in ("git_locks", _git.PART):
        return _git_idle_reason(part, role, opts)
    return None


def _other_transport(opts: config.Opts) -> str | None:
    transport = opts.get("transport", "zeromq")
    return None if transport == "zeromq" else f"the transport is {transport}, not zeromq"


def _has_no_master(opts: config.Opts, *, is_daemon: bool) -> bool:
    # A daemon takes jobs from its master even if its files are local.
    is_local = opts.get("file_client") == "local" and not opts.get("use_master_when_local")
    return opts.get("master_type") == "disable" or (is_local and not is_daemon)


def _fetches_from_git(role: str, opts: config.Opts) -> bool:
    return role != "syndic" and (role != "minion" or opts.get("file_client") == "local")


def _left_to_stock(daemon_role: str | None, opts: config.Opts) -> dict[str, str]:
    """Return the reason for each git role that stock serves, though the config gives it to us."""
    if not _fetches_from_git(daemon_role or opts.get("__role") or "minion", opts):
        return {}
    from saltext.hotpath._git import configured

    reasons = {role: selection.why_left_to_stock(role, opts) for role in configured.in_use(opts)}
    return {role: reason for role, reason in reasons.items() if reason}


def _git_idle_reason(part: str, role: str, opts: config.Opts) -> str | None:
    if not _fetches_from_git(role, opts):
        return f"only a master or a masterless minion fetches from git, and this is a {role}"
    from saltext.hotpath._git import configured

    in_use = configured.in_use(opts)
    served_by_us = [git_role for git_role in in_use if selection.serves(git_role, opts)]
    if not in_use:
        return "no git remote is configured"
    if part == _git.PART and not served_by_us:
        causes = "; ".join(dict.fromkeys(_left_to_stock(role, opts).values()))
        return f"one of Salt's providers serves {' and '.join(in_use)}{causes and ': '}{causes}"
    if part != _git.PART and served_by_us == in_use:
        return f"git_provider serves {' and '.join(in_use)}, with locks of its own"
    return None
