"""Reads facts about processes from proc(5)."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path


class _Stat:
    """The fields of ``/proc/<pid>/stat`` that we use. `fields` starts after the command's name."""

    def __init__(self, fields: list[str]) -> None:
        self.parent = int(fields[1])
        #: The start time, in clock ticks since boot.
        self.start = int(fields[19])


def identity(pid: int) -> str | None:
    """Return ``<boot id>/<pid>/<start time>``, which is unique though pids are reused."""
    stat = _stat(pid)
    boot = read_text("/proc/sys/kernel/random/boot_id").strip()
    return None if stat is None else f"{boot}/{pid}/{stat.start}"


def is_alive(pid: int, expected_identity: str | None) -> bool:
    """Return whether the process `pid` runs, and is still the one with that `identity`."""
    if os.path.exists(f"/proc/{pid}"):
        return identity(pid) == expected_identity
    # If /proc is mounted with hidepid, a daemon that has switched user is hidden even from its new
    # user.
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


def start_time(pid: int) -> float | None:
    """Return the Unix time at which a live process began."""
    stat = _stat(pid)
    booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return None if stat is None else booted + stat.start / os.sysconf("SC_CLK_TCK")


def runs_salt(pid: int) -> bool:
    return "salt" in read_text(f"/proc/{pid}/cmdline")


def process_tree(pid: int) -> list[int]:
    """Return the pids of a process and of all its descendants."""
    children: dict[int, list[int]] = {}
    for child, parent in processes():
        children.setdefault(parent, []).append(child)
    tree = [pid]
    for member in tree:
        tree += children.pop(member, ())
    return tree


def processes() -> Iterator[tuple[int, int]]:
    """Yield the pid of each live process, and of its parent."""
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := _stat(int(name))):
            yield int(name), stat.parent


def _stat(pid: int) -> _Stat | None:
    """Return None if the process is gone or a zombie."""
    fields = read_text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return _Stat(fields) if fields and fields[0] != "Z" else None


def read_text(path: str) -> str:
    """Return a file's content, or an empty string if it cannot be read."""
    try:
        return Path(path).read_bytes().decode("latin-1")
    except OSError:
        return ""
