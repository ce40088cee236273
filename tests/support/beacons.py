"""Helpers for the beacon tests, chiefly Salt's `Beacon` class driven one tick at a time."""

import contextlib
import ctypes
import os
import struct
import subprocess
import sys
import time
import uuid
from pathlib import Path

import salt.beacons
import salt.payload

from tests.support.daemons import Minion
from tests.support.waiting import wait_for

#: How long a tick waits for a worker thread, in seconds, as in ``src/watch/watcher.rs``.
TICK_TIMEOUT = 1


def inotify_descriptors(pid="self"):
    """Return the numbers of a process's inotify descriptors."""
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(link) == "anon_inode:inotify":
                found.append(int(link.name))
    return found


def exchange(one, other):
    """Swap two paths in one step, as ``mv --exchange`` does."""
    libc, at_cwd, rename_exchange = ctypes.CDLL(None, use_errno=True), -100, 2
    if libc.renameat2(at_cwd, bytes(one), at_cwd, bytes(other), rename_exchange):
        raise OSError(ctypes.get_errno(), "renameat2", str(one))


@contextlib.contextmanager
def deep_directory(top, length):
    """Make a directory whose path has `length` bytes or more. Yield that path, and a descriptor."""
    name = "-dir".rjust(250, "x")
    path, descriptor = top, os.open(top, os.O_DIRECTORY)
    try:
        while len(str(path)) < length:
            os.mkdir(name, dir_fd=descriptor)
            above, descriptor = descriptor, os.open(name, os.O_DIRECTORY, dir_fd=descriptor)
            os.close(above)
            path /= name
        yield path, descriptor
    finally:
        os.close(descriptor)
        # Python's own removal recurses, and can run out of stack or descriptors.
        subprocess.run(["rm", "-rf", top / name], check=True)


def _is_busy_watcher(task):
    try:
        if (task / "comm").read_text() != "hotpath-watch\n":
            return False
        call = (task / "syscall").read_text().split()
        # A thread that is preempted as it wakes up still shows its poll call.
        if "(sleeping)" not in (task / "status").read_text():
            return True
    except (FileNotFoundError, ProcessLookupError):
        return False
    # An idle worker polls its waker, and its inotify instance if it has one, with no timeout.
    return call[2:4] not in (["0x1", "0x0"], ["0x2", "0x0"])


def wait_for_idle_watchers():
    """Wait until the worker threads of this process's inotify beacons are idle."""
    tasks = Path("/proc/self/task")
    wait_for(
        lambda: not any(map(_is_busy_watcher, tasks.iterdir())), "the watchers", interval=0.001
    )


class Ticker:
    """Drives `salt.beacons.Beacon` in the test's process, as a minion's loop does."""

    def __init__(self, root, beacons, functions=None, **config):
        self.opts = Minion(root, id=f"minion-{uuid.uuid4().hex[:8]}", **config).opts
        self.opts.update(beacons=beacons, grains={})
        Path(self.opts["cachedir"], "proc").mkdir(parents=True)
        self.functions = functions or {}
        self.salt = salt.beacons.Beacon(self.opts, self.functions)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.opts.update(beacons={}, pillar={})
        self.tick()

    def refresh(self):
        if hasattr(self.salt, "close_beacons"):
            self.salt.close_beacons()
        self.salt = salt.beacons.Beacon(self.opts, self.functions)

    def tick(self):
        beacons = self.opts.get("pillar", {}).get("beacons", self.opts["beacons"])
        return self.salt.process(beacons, self.opts["grains"])

    def changes(self):
        """Tick once, and return each event as its change and the name of its file."""
        return [
            (event["data"]["change"], Path(event["data"]["path"]).name) for event in self.tick()
        ]

    def drain(self):
        """Tick until a tick has no events, and return the events of each tick."""
        return list(iter(self.tick, []))


class SynchronousTicker(Ticker):
    """A `Ticker` that waits for slow worker threads, which a real tick leaves to the next tick."""

    def tick(self):
        wait_for_idle_watchers()
        start = time.monotonic()
        events = super().tick()
        if time.monotonic() - start >= TICK_TIMEOUT:
            wait_for_idle_watchers()
        return events


@contextlib.contextmanager
def state_run(minion):
    """Simulate a state run on a `Ticker`: a job file in its cache, and a live process for it."""
    job_file = Path(minion.opts["cachedir"], "proc", "20260101000000000000")
    command = [sys.executable, "-c", "print('salt', flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        draft = job_file.parent.with_name("job")
        draft.write_bytes(salt.payload.dumps({"pid": job.pid, "fun": "state.apply", "jid": "1"}))
        # A real run lasts long enough for the beacon to open its file.
        with _waiting_for_open(draft):
            draft.rename(job_file)
        yield
        job_file.unlink()
        job.communicate(b"\n")


@contextlib.contextmanager
def _waiting_for_open(path):
    """On leaving the block, wait until something has opened `path`."""
    import pyinotify

    watches = pyinotify.WatchManager()
    notifier = pyinotify.Notifier(watches)
    watches.add_watch(str(path), pyinotify.IN_OPEN)
    try:
        yield
        assert notifier.check_events(timeout=60_000)
    finally:
        notifier.stop()


class Reported:
    """The files in `folder` that a minion's beacons report to its master from now on."""

    def __init__(self, master, minion, folder):
        self._events = master.events()
        self._prefix = f"salt/beacon/{minion.id}/"
        self._folder = folder

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._events.__exit__()

    def paths(self):
        return [Path(data["path"]) for _, data in self._events.seen(self._prefix)]

    def _all(self):
        return [path.name for path in self.paths()]

    def names(self):
        return [name for name in self._all() if not name.startswith("marker-")]

    def flush(self):
        """Create marker files until one is reported, and return the other names reported so far.

        On an `ORDERED` master, every earlier event has arrived by then.
        """
        markers = set()

        def is_delivered():
            markers.add(name := f"marker-{uuid.uuid4().hex}")
            (self._folder / name).touch()
            return not markers.isdisjoint(self._all())

        wait_for(is_delivered, "a new file to be reported", interval=0.2)
        return self.names()


def login_record(user, line="pts/0", kind=7):
    """Return one record of ``wtmp`` or ``btmp``. Kind 7 is a login, and 8 a logout."""
    fields = (kind, 1, line.encode(), b"", os.fsencode(user), b"host", *[0] * 9)
    return struct.pack("hi32s4s32s256shhiii4i20x", *fields)


def append(path, content):
    with open(path, "ab") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
