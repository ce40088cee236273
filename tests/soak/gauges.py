"""Samples the memory, descriptors and threads of each long-lived process, to find leaks."""

import collections
import contextlib
import os
import re
from pathlib import Path

import psutil
from salt.utils.process import ProcessManager

#: Before 3008, Salt leaks two pipes for each job or other child that has ended, at least until
#: Python's next full garbage collection. On those versions, pipes are counted separately.
_SALT_KEEPS_PIPES = "close" not in ProcessManager.restart_process.__code__.co_names


def sample_forever(site):
    """A workload (see `workloads`) that samples every process each two seconds."""
    while True:
        # Count processes by session, because orphans and zombies stay in their daemon's session.
        sessions = collections.Counter(map(_session, psutil.pids()))
        for daemon, supervisor in site.supervisors.copy().items():
            name = daemon.root.name
            _sample(site, supervisor.pid, f"{name} supervisor", processes=sessions[supervisor.pid])
            for child, process_type in site.children(supervisor).items():
                _sample(site, child.pid, f"{name} {process_type}")
        for minion, pid in site.minion_pids.items():
            _sample(site, pid, f"{minion.id} minion")
        yield 2


def _session(pid):
    with contextlib.suppress(OSError):
        return os.getsid(pid)
    return None


def _descriptors(pid):
    for number in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(f"/proc/{pid}/fd/{number}")


def _sample(site, pid, name, **gauges):
    try:
        status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
        descriptors = list(_descriptors(pid))
        # Unlike the resident size, this sum does not fall when the kernel reclaims memory.
        gauges["MiB of memory"] = (int(status["RssAnon"]) + int(status["VmSwap"])) / 1024
        gauges["threads"] = int(status["Threads"])
    except (OSError, KeyError):  # The process has just died.
        return
    pipes = sum(target.startswith("pipe:") for target in descriptors) if _SALT_KEEPS_PIPES else 0
    gauges["descriptors"] = len(descriptors) - pipes
    gauges["pipes that Salt keeps"] = pipes
    gauges["inotify handles"] = descriptors.count("anon_inode:inotify")
    site.journal.write("sample", pid=pid, name=name, gauges=gauges)
