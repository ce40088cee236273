"""Measures the use of open files and of inotify(7) against the kernel's limits."""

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
    """Return a process's open files and its soft limit, or None if /proc does not tell."""
    limit = re.search(
        r"^Max open files +(\d+)", procfs.read_text(f"/proc/{pid}/limits"), re.MULTILINE
    )
    with contextlib.suppress(OSError):
        # Since Linux 6.2, the folder's size is the count. Reading it needs no right to list the
        # folder.
        used = os.stat(f"/proc/{pid}/fd").st_size or len(os.listdir(f"/proc/{pid}/fd"))
        return Usage(used, int(limit[1])) if limit else None
    return None


def inotify_limit(resource: str) -> int | None:
    """Return a user's limit on ``watches`` or ``instances``.

    That is the lower of the host's limit and the user namespace's.
    """
    paths = f"/proc/sys/fs/inotify/max_user_{resource}", f"/proc/sys/user/max_inotify_{resource}"
    return min((int(text) for text in map(procfs.read_text, paths) if text), default=None)


def inotify_usage() -> dict[str, Usage]:
    """Return the ``watches`` and ``instances`` of all the processes that share our limits."""
    used = {"watches": 0, "instances": 0}
    for pid, parent in procfs.processes():
        for number in _inotify_descriptors(pid):
            # A descriptor that a child has inherited is its parent's instance, so count it once.
            if not _is_inotify(parent, number):
                used["instances"] += 1
                fdinfo = procfs.read_text(f"/proc/{pid}/fdinfo/{number}")
                used["watches"] += fdinfo.count("inotify wd:")
    limits = {resource: inotify_limit(resource) for resource in used}
    return {
        resource: Usage(used[resource], limit)
        for resource, limit in limits.items()
        if limit is not None
    }


def _inotify_descriptors(pid: int) -> list[str]:
    """List a process's inotify descriptors, if it has our user and our user namespace."""
    with contextlib.suppress(OSError):
        if os.stat(f"/proc/{pid}").st_uid == os.geteuid() and (
            _read_link(f"/proc/{pid}/ns/user") == _read_link("/proc/self/ns/user")
        ):
            return [number for number in os.listdir(f"/proc/{pid}/fd") if _is_inotify(pid, number)]
    return []


def _is_inotify(pid: int, descriptor: str) -> bool:
    return _read_link(f"/proc/{pid}/fd/{descriptor}") == "anon_inode:inotify"


def _read_link(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None
