"""Why a part that is on has no work in a daemon."""

from __future__ import annotations

from saltext.hotpath import _git, config


def reason(part: str, daemon: str | None, opts: config.Opts) -> str | None:
    """`daemon` is the daemon's role, or None for a command such as ``salt-call``."""
    role = daemon or opts.get("__role") or "minion"
    if part == "beacons" and role != "minion":
        return f"only a minion runs beacons, and this is a {role}"
    if part == "request_broker":
        if role != "master":
            return f"only a master has a request port, and this is a {role}"
        # A master listens on each transport in transport_opts too.
        return None if "zeromq" in (opts.get("transport_opts") or ()) else _other_transport(opts)
    if part == "request_client":
        is_masterless = role == "minion" and _has_no_master(opts, is_daemon=daemon is not None)
        return "this minion has no master" if is_masterless else _other_transport(opts)
    if part in ("git_locks", _git.PART):
        return _of_git(part, role, opts)
    return None


def _other_transport(opts: config.Opts) -> str | None:
    transport = opts.get("transport", "zeromq")
    return None if transport == "zeromq" else f"the transport is {transport}, not zeromq"


def _has_no_master(opts: config.Opts, *, is_daemon: bool) -> bool:
    # A daemon takes jobs from its master even if its files are local.
    is_local = opts.get("file_client") == "local" and not opts.get("use_master_when_local")
    return opts.get("master_type") == "disable" or (is_local and not is_daemon)


def _of_git(part: str, role: str, opts: config.Opts) -> str | None:
    if role == "syndic" or (role == "minion" and opts.get("file_client") != "local"):
        return f"only a master or a masterless minion fetches from git, and this is a {role}"
    from saltext.hotpath import _git_roles

    in_use = _git_roles.in_use(opts)
    ours = [it for it in in_use if _git.serves(it, opts)]
    if not in_use:
        return "no git remote is configured"
    if part == _git.PART and not ours:
        return f"one of Salt's providers serves {' and '.join(in_use)}"
    if part != _git.PART and ours == in_use:
        return f"git_provider serves {' and '.join(in_use)}, with locks of its own"
    return None
