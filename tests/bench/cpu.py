"""The CPU time of a daemon's processes, to the nanosecond: psutil counts in ticks of 10 ms."""

import contextlib
import ctypes
import time

import psutil

_libc = ctypes.CDLL(None)


def by_process(node):
    """Return the CPU seconds that each live process of `node` has used, ended threads included."""
    used = {}
    for process in node.processes():
        clock = ctypes.c_int()
        if _libc.clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
            with contextlib.suppress(OSError):
                used[process.pid] = time.clock_gettime(clock.value)
    return used


def with_ended_children(node):
    """Return the CPU seconds of `node`'s processes and of their ended children, in ticks."""
    total = 0
    for process in node.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def seconds(node, work):
    """Return the CPU seconds that all processes of `node` use while `work()` runs."""
    before = by_process(node)
    work()
    return sum(used - before.get(pid, 0) for pid, used in by_process(node).items())
