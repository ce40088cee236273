"""Salt's git objects over a real cache, and processes that die while they work on it."""

import contextlib
import ctypes
import errno
import fcntl
import functools
import multiprocessing
import os
import platform
import select
import signal
import struct
import subprocess
import traceback
import warnings
from pathlib import Path

import psutil
import salt.config
import salt.fileserver.gitfs
import salt.pillar.git_pillar
import salt.runners.winrepo
import salt.utils.gitfs
from salt.exceptions import GitLockError

import saltext.hotpath  # noqa: F401  (In a Salt program, the loader does this.)
from tests.support.daemons import is_alive
from tests.support.git import Repository, declared_options, git, pillar_files
from tests.support.git_servers import HOST, HttpServer, Relay
from tests.support.waiting import wait_for

FORK = multiprocessing.get_context("fork")
BRANCH = "refs/remotes/origin/master"

_ROLES = {
    "gitfs": (salt.utils.gitfs.GitFS, salt.fileserver.gitfs),
    "git_pillar": (salt.utils.gitfs.GitPillar, salt.pillar.git_pillar),
    "winrepo": (salt.utils.gitfs.WinRepo, salt.runners.winrepo),
}


@functools.cache
def _default_opts():
    return salt.config.master_config(None)


class Cache:
    """An upstream repository, and one role's cache of it."""

    def __init__(self, folder, role="git_pillar", provider="pygit2", **opts):
        self.folder = Path(folder)
        self.role = role
        self.upstream = Repository(self.folder / "upstream", pillar_files(version=1))
        self.remotes = [f"master {self.upstream.url}"]
        if role != "git_pillar":
            self.remotes = [self.upstream.url]
        self.opts = {
            **_default_opts(),
            "cachedir": str(self.folder / "cache"),
            "sock_dir": str(self.folder),
            "hotpath": ["git_locks"],
            "ext_pillar": [{"git": self.remotes}] if role == "git_pillar" else [],
            "gitfs_remotes": self.remotes if role == "gitfs" else [],
            f"{role}_provider": provider,
            **opts,
        }

    def open(self, **changes):
        """Return a new ``GitFS``, ``GitPillar`` or ``WinRepo``."""
        kind, module = _ROLES[self.role]
        salt.utils.gitfs.GitFS.instance_map.clear()
        return kind({**self.opts, **changes}, self.remotes, **declared_options(module))

    def remote(self, **changes):
        (remote,) = self.open(**changes).remotes
        return remote

    def stock_remote(self):
        """Return a remote with the part off."""
        return self.remote(hotpath=False)

    def next_update_works(self, remote):
        """Commit, fetch once, and return whether the commit arrived."""
        commit = self.upstream.commit({})
        remote.fetch()
        return git(remote.gitdir, "for-each-ref", "--format=%(objectname)", BRANCH) == commit


def lock_file(remote, lock_type="update"):
    return Path(remote._get_lock_file(lock_type))


def is_free(remote, lock_type="update"):
    try:
        with remote.gen_lock(lock_type):
            return True
    except GitLockError:
        return False


def is_running(pid):
    try:
        return is_alive(psutil.Process(pid))
    except psutil.NoSuchProcess:
        return False


def fork():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About pytest's own threads.
        return os.fork()


class Child:
    """Runs `body` in a forked process with its own process group, which `__exit__` kills."""

    def __init__(self, body):
        self.status = None
        self.pid = fork()
        if self.pid == 0:
            try:
                os.setsid()
                # Use a new semaphore, so that dying while holding it does not block other tests.
                salt.utils.gitfs.GitProvider._master_lock = FORK.Lock()
                body()
                os._exit(0)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)

    def wait(self):
        """Return the exit code, or the negated signal."""
        if self.status is None:
            self.status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.status

    def kill(self, number=signal.SIGKILL):
        """Signal only this process, and not its children, and wait for it to exit."""
        os.kill(self.pid, number)
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.status is None:
            self.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def holder(remote, lock_type="update", first=lambda: None):
    """Yield a child that has taken the lock, has then called `first`, and waits to be killed."""
    ready = FORK.RawValue("b")

    def hold():
        with remote.gen_lock(lock_type):
            first()
            ready.value = True
            signal.pause()

    with Child(hold) as child:
        wait_for(lambda: ready.value, "the child to take the lock", interval=0.005)
        yield child


class Stall:
    """A git hook that stalls the next fetch of a new commit while git has the branch locked."""

    def __init__(self, git_dir):
        self._pids = Path(git_dir) / "stalled"
        hook = Path(git_dir) / "hooks" / "reference-transaction"
        hook.parent.mkdir(exist_ok=True)
        draft = hook.with_suffix(".new")
        draft.write_text(
            "#!/bin/sh\n"
            f'[ "$1" = prepared ] && grep -q {BRANCH} || exit 0\n'
            'rm "$0"\n'
            'echo $PPID $$ > "$(dirname "$0")/../stalled"\n'
            "exec sleep 300\n"
        )
        draft.chmod(0o755)
        draft.rename(hook)

    def wait(self):
        """Return the pids of the stopped git and of its hook."""
        text = wait_for(lambda: self._pids.exists() and self._pids.read_text(), "git to stall")
        return [int(pid) for pid in text.split()]


class StallingServer(Relay):
    """Serves the repositories under `root` over HTTP, and stops sending in the middle of a pack."""

    def __init__(self, root):
        self._http = HttpServer(root)
        super().__init__(self._http.port)
        self.url = f"http://{HOST}:{self.port}"

    def pump(self, client, upstream):
        allowed = 80_000  # More than git's first packet, which has up to 64 KiB.
        while allowed:
            ready = select.select([client, upstream], [], [])[0][0]
            if not (data := ready.recv(allowed)):
                return
            (client if ready is upstream else upstream).sendall(data)
            allowed -= len(data) if ready is upstream else 0
        self.closed.wait()

    def __exit__(self, *_):
        super().__exit__()
        self._http.__exit__()


def start_waiting_git(folder, *arguments):
    """Start a git command that waits for its input, until its ``with`` block ends."""
    command = ["git", *arguments]
    return subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def kill_all(pids):
    """Kill the processes as a power cut would: all are stopped first, so none sees another die."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    wait_for(lambda: not any(map(is_running, pids)), "the processes to die")


def become_subreaper():
    """Become the parent of this process's orphaned descendants, as a service manager does."""
    set_child_subreaper = 36
    assert ctypes.CDLL(None).prctl(set_child_subreaper, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0


def lose_kernel_locks():
    """Install a seccomp filter that fails kernel locks as NFS without a lock service does."""
    load, skip_unless_equal, answer = 0x20, 0x15, 0x06
    fcntl_call = {"x86_64": 72, "aarch64": 25}[platform.machine()]
    instructions = [
        (load, 0, 0, 0),  # The system call's number.
        (skip_unless_equal, 0, 3, fcntl_call),
        (load, 0, 0, 24),  # Its second argument.
        (skip_unless_equal, 0, 1, fcntl.F_OFD_SETLK),
        (answer, 0, 0, 0x0005_0000 | errno.ENOLCK),
        (answer, 0, 0, 0x7FFF_0000),  # Allowed.
    ]
    code = ctypes.create_string_buffer(
        b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)
    )
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    prctl, no_new_privileges, set_seccomp, as_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    assert prctl(set_seccomp, ctypes.c_ulong(as_filter), program) == 0
