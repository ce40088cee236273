"""Salt's own beacon machinery, driven tick by tick in the test's process."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time
import uuid
from pathlib import Path

import salt.beacons
import salt.payload

from tests.support.daemons import Minion
from tests.support.waiting import wait_for

#: For how many seconds a tick waits for a watcher's thread.
PATIENCE = 1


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
        # A thread that is stopped as it wakes still shows its poll.
        if "(sleeping)" not in (task / "status").read_text():
            return True
    except (FileNotFoundError, ProcessLookupError):
        return False
    # At rest, it polls its bell and its inotify instance, if it has one, with no timeout.
    return call[2:4] not in (["0x1", "0x0"], ["0x2", "0x0"])


def await_watchers():
    """Wait until the threads of this process's inotify beacons have nothing left to do."""
    tasks = Path("/proc/self/task")
    wait_for(
        lambda: not any(map(_is_busy_watcher, tasks.iterdir())), "the watchers", interval=0.001
    )


class Ticker:
    """Does with `salt.beacons.Beacon` what a minion does."""

    def __init__(self, root, beacons, functions=None, **config):
        self.opts = Minion(root, id=f"minion-{uuid.uuid4().hex[:8]}", **config).opts
        self.opts.update(beacons=beacons, grains={})
        Path(self.opts["cachedir"], "proc").mkdir(parents=True)
        self.functions = functions or {}
        self.salt = salt.beacons.Beacon(self.opts, self.functions)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.opts["beacons"] = {}
        self.tick()

    def refresh(self):
        if hasattr(self.salt, "close_beacons"):
            self.salt.close_beacons()
        self.salt = salt.beacons.Beacon(self.opts, self.functions)

    def tick(self):
        return self.salt.process(self.opts["beacons"], {})

    def changes(self):
        """Tick once, and return each event as its change and the name of its file."""
        return [(it["data"]["change"], Path(it["data"]["path"]).name) for it in self.tick()]

    def drain(self):
        """Tick until no more comes, and return each tick's events."""
        return list(iter(self.tick, []))


class PatientTicker(Ticker):
    """A tick gives up on a slow watcher, and leaves its work to the next. These ticks do not."""

    def tick(self):
        await_watchers()
        start = time.monotonic()
        events = super().tick()
        if time.monotonic() - start >= PATIENCE:
            await_watchers()
        return events


@contextlib.contextmanager
def state_run(minion):
    """Keep a job's file in a `Ticker`'s cache, and its process alive."""
    job_file = Path(minion.opts["cachedir"], "proc", "20260101000000000000")
    command = [sys.executable, "-c", "print('salt', flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        draft = job_file.parent.with_name("job")
        draft.write_bytes(salt.payload.dumps({"pid": job.pid, "fun": "state.apply", "jid": "1"}))
        # A real run lasts long enough for the beacon to open its file.
        with _opening_awaited(draft):
            draft.rename(job_file)
        yield
        job_file.unlink()
        job.communicate(b"\n")


@contextlib.contextmanager
def _opening_awaited(path):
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
        """Make files until one is reported.

        By then, on an `ORDERED` master, so is all before it that ever will be.
        """
        markers = set()

        def has_arrived():
            markers.add(name := f"marker-{uuid.uuid4().hex}")
            (self._folder / name).touch()
            return not markers.isdisjoint(self._all())

        wait_for(has_arrived, "a new file to be reported", interval=0.2)
        return self.names()
