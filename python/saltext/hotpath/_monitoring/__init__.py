"""What an operator sees: the status, the doctor's findings, metrics and alerts.

A daemon leaves records through `daemon`, and whoever asks finds them through `sighting`. `report`
makes the status of them, which `doctor` judges and `metrics` prints.
"""

from __future__ import annotations

from typing import Any

from saltext.hotpath import _git, _hooks, config
from saltext.hotpath._core import parts

Part = dict[str, Any]
Parts = dict[str, Part]


def wanted(opts: config.Opts) -> frozenset[str]:
    """Return the parts that `opts` asks for, in any way."""
    is_named = any(_git.is_named(role, opts) for role in _git.ROLES)
    return config.parse(opts.get("hotpath")).parts | ({_git.PART} if is_named else set())


def check_parts(opts: config.Opts, daemon: str | None = None) -> Parts:
    """Like `parts_so_far`, but first import Salt's side of each part to find out."""
    asked = sorted(wanted(opts))
    for part in (*asked, parts.MONITORING) if asked else ():
        _hooks.check(part)
    for role in _git.ROLES:
        # This finds out whether the cache can have locks.
        _git.serves(role, opts)
    for part in asked:
        parts.review_again(part, opts)
    return parts_so_far(opts, daemon)


def parts_so_far(opts: config.Opts, daemon: str | None = None) -> Parts:
    """Describe each part in this process. `daemon` is its role, or None if it is a command."""
    asked = wanted(opts)
    off = not_running("off", "the hotpath setting does not turn it on")
    found = {it: _asked_for(it, daemon, opts) if it in asked else dict(off) for it in config.PARTS}
    if asked and (obstacle := parts.obstacle(parts.MONITORING)):
        found[parts.MONITORING] = not_running("stood down", obstacle)
    return found


def running(part: str, daemon: str | None, opts: config.Opts) -> Part:
    """Describe a part that is on."""
    from saltext.hotpath._monitoring import idle

    reason = idle.reason(part, daemon, opts)
    return {"state": "on", "serving": not reason, **({"reason": reason} if reason else {})}


def not_running(state: str, reason: str) -> Part:
    return {"state": state, "serving": False, "reason": reason}


def _asked_for(part: str, daemon: str | None, opts: config.Opts) -> Part:
    described = {} if parts.obstacle(part, opts) else running(part, daemon, opts)
    # Asking whether it has work can make a git part stand down.
    if obstacle := parts.obstacle(part, opts):
        described = not_running("stood down", obstacle)
    names = parts.unreviewed(part)
    return {**described, "unreviewed": names} if names else described
