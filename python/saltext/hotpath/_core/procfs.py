"""What the kernel tells of processes."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from pathlib import Path


class _Stat:
    def __init__(self, fields: list[str]) -> None:
        self.parent = int(fields[1])
        #: Clock ticks from the boot to its start.
        self.start = int(fields[19])


def identity(pid: int) -> str | None:
    """Return what tells a live process from any other that has had its pid, in any boot."""
    stat = _stat(pid)
    boot = text("/proc/sys/kernel/random/boot_id").strip()
    return None if stat is None else f"{boot}/{pid}/{stat.start}"


def is_alive(pid: int, known_as: str | None) -> bool:
    if os.path.exists(f"/proc/{pid}"):
        return identity(pid) == known_as
    # With hidepid, a daemon that has changed its user is hidden even from that user.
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
    return "salt" in text(f"/proc/{pid}/cmdline")


def family(pid: int) -> list[int]:
    """Return a process and its descendants."""
    children: dict[int, list[int]] = {}
    for other, parent in processes():
        children.setdefault(parent, []).append(other)
    found = [pid]
    for member in found:
        found += children.pop(member, ())
    return found


def processes() -> Iterator[tuple[int, int]]:
    """Yield the pid of each live process, and of its parent."""
    for name in os.listdir("/proc"):
        if name.isdigit() and (stat := _stat(int(name))):
            yield int(name), stat.parent


def _stat(pid: int) -> _Stat | None:
    fields = text(f"/proc/{pid}/stat").rpartition(")")[2].split()
    return _Stat(fields) if fields and fields[0] != "Z" else None


def text(path: str) -> str:
    """Return what a file holds, or nothing if it cannot be read."""
    try:
        return Path(path).read_bytes().decode("latin-1")
    except OSError:
        return ""
