"""The journal of a run: a JSON Lines file to which the soak and all its daemons append.

| Kind | Written by | When |
|---|---|---|
| `change` | a workload | just before it changes a watched file |
| `batch` | a minion | as it hands a tick's beacon events to Salt |
| `event`, `job` | a worker | once a beacon event or a job's return is on the master's bus |
| `rendering`, `pillar` | a worker | before and after it compiles the git pillar |
| `push` | a workload | after a commit |
| `swap` | a workload | after a round of directory swaps |
| `probe` | the soak | after a request made during slow links or a full disk |
| `process` | a daemon | as it starts a long-lived child |
| `fault` | the soak | once a fault is over |
| `sample` | the soak | for each long-lived process, every two seconds |
| `survivors` | the soak | at the end |
| `trouble` | the soak | when a daemon did not stop or recover in time |
"""

import collections
import contextlib
import json
import os
import re
import threading
import time
from types import SimpleNamespace


def write(path, kind, /, **fields):
    """Append a record, stamped with the monotonic clock that all processes share.

    The record goes out in one write(2), so that a kill cannot leave half of it.
    """
    line = json.dumps([kind, {"at": time.monotonic(), **fields}], default=repr) + "\n"
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        os.write(descriptor, line.encode())
    finally:
        os.close(descriptor)


def start_time(pid):
    """Return a process's start time, which tells it from a later process with the same pid."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[19]
    return None


def versions_in(text):
    """Return ``{repository: [number, ...]}`` for each ``repository@number`` in `text`."""
    versions = collections.defaultdict(list)
    for repository, number in re.findall(r"(?<![a-z])([a-z]+)@(\d+)", text):
        versions[repository].append(int(number))
    return versions


class Journal:
    """Writes the journal, and reads it incrementally. A record's fields are its attributes."""

    def __init__(self, path):
        self.path = path
        path.touch()
        self._records = collections.defaultdict(list)
        self._offset = 0
        self._lock = threading.Lock()

    def write(self, kind, /, **fields):
        write(self.path, kind, **fields)

    def __getitem__(self, kind):
        """Return the records of `kind` so far, oldest first."""
        with self._lock, self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                record_kind, fields = json.loads(line)
                self._records[record_kind].append(SimpleNamespace(**fields))
            return list(self._records[kind])
