"""How near processes are to the kernel's limits."""

from __future__ import annotations

import contextlib
import os
import re
from typing import NamedTuple

from saltext.hotpath._core import procfs


class Usage(NamedTuple):
    used: int
    limit: int


def descriptors(pid: int) -> Usage | None:
    limit = re.search(r"^Max open files +(\d+)", procfs.text(f"/proc/{pid}/limits"), re.MULTILINE)
    with contextlib.suppress(OSError):
        # Since Linux 6.2 the size is the count, and can be had where the listing is forbidden.
        used = os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
        return Usage(used, int(limit[1])) if limit else None
    return None


def inotify_limit(what: str) -> int | None:
    """Return how many ``watches`` or ``instances`` a user may have, here and in this namespace."""
    paths = f"/proc/sys/fs/inotify/max_user_{what}", f"/proc/sys/user/max_inotify_{what}"
    return min((int(text) for text in map(procfs.text, paths) if text), default=None)


def inotify_usage() -> dict[str, Usage]:
    """Return the ``watches`` and ``instances`` of all the processes that share our limits."""
    used = {"watches": 0, "instances": 0}
    for pid, parent in procfs.processes():
        for number in _inotify_descriptors(pid):
            # A forked child has its parent's instance, not another.
            if not _is_inotify(parent, number):
                used["instances"] += 1
                used["watches"] += procfs.text(f"/proc/{pid}/fdinfo/{number}").count("inotify wd:")
    limits = {what: inotify_limit(what) for what in used}
    return {what: Usage(used[what], limit) for what, limit in limits.items() if limit is not None}


def _inotify_descriptors(pid: int) -> list[str]:
    with contextlib.suppress(OSError):
        if os.stat(f"/proc/{pid}").st_uid == os.geteuid() and (
            _link(f"/proc/{pid}/ns/user") == _link("/proc/self/ns/user")
        ):
            return [it for it in os.listdir(f"/proc/{pid}/fd") if _is_inotify(pid, it)]
    return []


def _is_inotify(pid: int, descriptor: str) -> bool:
    return _link(f"/proc/{pid}/fd/{descriptor}") == "anon_inode:inotify"


def _link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
