"""Git locks under Salt's own git classes, with real repositories and killed processes."""

import contextlib
import errno
import logging
import os
import random
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import salt.runners.cache
import salt.runners.git_pillar
import salt.utils.gitfs
from salt.exceptions import GitLockError

from tests.support.git import PROVIDERS, git
from tests.support.git_locks import (
    BRANCH,
    FORK,
    Cache,
    Child,
    Stall,
    StallingServer,
    become_subreaper,
    fork,
    holder,
    is_free,
    is_running,
    kill_all,
    lock_file,
    lose_kernel_locks,
    start_waiting_git,
)
from tests.support.git_servers import openssh
from tests.support.logs import warnings_of
from tests.support.waiting import wait_for

WITH_SUBPROCESSES = [name for name in PROVIDERS if name != "pygit2"]
#: Gitcli has a working tree from the release that also checks out commit ids.
GITCLI_CHECKS_OUT = hasattr(salt.utils.gitfs.GitProvider, "checks_out_to_working_dir")
WITH_CHECKOUTS = [name for name in PROVIDERS if name != "gitcli" or GITCLI_CHECKS_OUT]
#: A checkout writes these in order. The tests make it die at "fatal", between "a" and "z".
FATAL_FILES = {"a": "a", "data.sls": "new", "fatal": "x" * 100_000, "z": "z"}
#: Above the kernel's highest pid.
NO_PID = 2**22 + 1


@pytest.fixture
def cache(scratch):
    return Cache(scratch)


@pytest.fixture
def remote(cache):
    return cache.remote()


@pytest.fixture
def machine(remote):
    with remote.gen_lock():
        return lock_file(remote).read_text().split("\n")[1]


@pytest.fixture
def run(cache, monkeypatch):
    def call(module, function, *arguments):
        monkeypatch.setattr(module, "__opts__", cache.opts, raising=False)
        return getattr(module, function)(*arguments)

    return call


def backdate(path, seconds):
    then = time.time() - seconds
    os.utime(path, (then, then))


def working_tree(remote):
    is_bare = remote.provider == "gitcli"
    return Path(remote.get_salt_working_dir() if is_bare else remote.get_cachedir())


def commit_fatal_files(cache):
    return cache.upstream.commit({**FATAL_FILES, ".gitattributes": "fatal filter=die\n"})


def check_out_with_filter(remote, command):
    """Check out with `command` as the smudge filter of the file "fatal".

    pygit2 runs no filters, so a file size limit kills it at that file instead.
    """
    if remote.provider == "pygit2":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    os.environ.update(
        GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="filter.die.smudge", GIT_CONFIG_VALUE_0=command
    )
    remote.checkout(fetch_on_fail=False)


def die_at_the_fatal_file(remote):
    assert Child(lambda: check_out_with_filter(remote, f"kill -9 -{os.getpid()}")).wait() < 0


def test_without_kernel_locks_stock_runs_and_one_warning_says_why(cache, remote, caplog):
    def update_twice():
        lose_kernel_locks()
        assert cache.next_update_works(remote)
        assert cache.next_update_works(remote)
        (warning,) = warnings_of(caplog, "saltext")
        assert "has no kernel locks" in warning

    assert Child(update_twice).wait() == 0


@pytest.mark.oldest_and_newest
class TestDeadHolder:
    @pytest.mark.parametrize("provider", PROVIDERS)
    @pytest.mark.parametrize("role", ["gitfs", "git_pillar", "winrepo"])
    def test_the_next_update_succeeds(self, scratch, role, provider):
        cache = Cache(scratch, role, provider)
        remote = cache.remote()
        with holder(remote) as child:
            assert not cache.next_update_works(remote)
            child.kill()
        assert cache.next_update_works(remote)
        assert not lock_file(remote).exists()

    @pytest.mark.parametrize("lock_type", ["checkout", "mountpoint"])
    def test_the_next_mounted_checkout_succeeds(self, cache, lock_type):
        cache.remotes[0] = {cache.remotes[0]: [{"mountpoint": "mounted"}]}
        pillar = cache.open()
        with holder(pillar.remotes[0], lock_type) as child:
            child.kill(signal.SIGTERM)
        pillar.checkout()
        (folder,) = pillar.pillar_dirs
        assert (Path(folder) / "mounted" / "data.sls").read_text() == "version: 1\n"

    def test_a_reused_pid_wedges_stock_but_not_us(self, cache, remote):
        with holder(remote) as child:
            child.kill()
        path = lock_file(remote)
        path.write_text(path.read_text().replace(str(child.pid), str(os.getpid()), 1))
        assert not cache.next_update_works(cache.stock_remote())
        assert cache.next_update_works(remote)

    def test_an_empty_file_wedges_stock_but_not_us(self, cache, remote):
        lock_file(remote).touch()
        assert not cache.next_update_works(cache.stock_remote())
        assert cache.next_update_works(remote)

    def test_a_signal_ends_the_wait_for_an_empty_file(self, remote):
        def wait():
            signal.signal(signal.SIGALRM, lambda *_: os._exit(7))
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            remote.fetch()

        lock_file(remote).touch()
        assert Child(wait).wait() == 7
        assert lock_file(remote).read_text() == ""

    def test_stocks_semaphore_is_not_needed(self, cache, remote):
        with salt.utils.gitfs.GitProvider._master_lock:
            assert cache.next_update_works(remote)
            assert remote.lock()[0]
            assert remote.clear_lock()[0]

    @pytest.mark.parametrize("provider", WITH_SUBPROCESSES)
    @pytest.mark.parametrize("git_dies_too", [True, False])
    def test_a_death_in_the_middle_of_a_fetch(self, scratch, provider, git_dies_too):
        cache = Cache(scratch, provider=provider)
        remote = cache.remote()
        remote.fetch()
        stall = Stall(remote.gitdir)
        cache.upstream.commit({})
        with Child(remote.fetch) as child:
            git_pids = stall.wait()
            kill_all([child.pid, *git_pids] if git_dies_too else [child.pid])
            assert Path(remote.gitdir, f"{BRANCH}.lock").exists()
            assert cache.next_update_works(remote)
            assert not any(map(is_running, git_pids))

    # In protocol version 0, git's lock file belongs to a helper, `fetch-pack`.
    @pytest.mark.parametrize(("protocol", "death"), [(2, "unwound"), (0, "killed")])
    def test_a_helper_that_outlives_its_fetch_is_killed(self, scratch, protocol, death):
        cache = Cache(scratch, provider=WITH_SUBPROCESSES[-1])
        remote = cache.remote()
        remote.fetch()
        cache.upstream.commit({"big": os.urandom(100_000)})

        def fetch():
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            os.environ["no_proxy"] = "*"
            command = ["-c", f"protocol.version={protocol}", "fetch", "--depth=1"]
            with contextlib.suppress(SystemExit), remote.gen_lock():
                git(remote.gitdir, *command, f"{server.url}/upstream")

        with StallingServer(scratch) as server, Child(fetch) as child:
            leftover = Path(remote.gitdir, "shallow.lock")
            wait_for(leftover.exists, "the pack to start")
            fetcher, *helpers = psutil.Process(child.pid).children(recursive=True)
            if death == "unwound":
                child.kill(signal.SIGTERM)
            else:
                kill_all([child.pid, fetcher.pid])
            assert cache.next_update_works(remote)
            assert not leftover.exists()
            assert not any(is_running(helper.pid) for helper in helpers)

    def test_an_ssh_that_outlives_its_fetch_is_killed(self, cache, remote):
        ssh = openssh("ssh")

        def fetch():
            os.environ["GIT_SSH_COMMAND"] = f"'{ssh}' -F /dev/null"
            with remote.gen_lock():
                git(remote.gitdir, "fetch", f"ssh://127.0.0.1:{silent.getsockname()[1]}/a.git")

        with socket.create_server(("127.0.0.1", 0)) as silent, Child(fetch) as child:
            silent.settimeout(90)
            with silent.accept()[0]:
                fetcher, *helpers = psutil.Process(child.pid).children(recursive=True)
                kill_all([child.pid, fetcher.pid])
                assert cache.next_update_works(remote)
                assert not any(is_running(helper.pid) for helper in helpers)

    def test_a_slow_fetch_does_not_hold_up_the_next_checkout(self, scratch):
        cache = Cache(scratch, provider="gitpython")
        remote = cache.remote()
        remote.checkout()
        cache.upstream.commit({"data.sls": "version: 2\n"})
        remote.fetch()
        stall = Stall(remote.gitdir)
        cache.upstream.commit({})
        with Child(remote.fetch):
            stall.wait()
            with holder(remote, "checkout", first=Path(remote.gitdir, "index.lock").touch) as child:
                child.kill()
            tree = remote.checkout(fetch_on_fail=False)
            assert Path(tree, "data.sls").read_text() == "version: 2\n"
            assert Path(remote.gitdir, f"{BRANCH}.lock").exists()

    @pytest.mark.parametrize("lock_type", ["update", "checkout"])
    def test_recovery_is_deferred_while_a_running_git_may_own_a_lock_file(
        self, scratch, caplog, lock_type
    ):
        cache = Cache(scratch, provider="gitpython")
        remote = cache.remote()
        git(
            remote.gitdir, "config", "maintenance.auto", "false"
        )  # No background git after fetches.
        data = Path(remote.checkout(), "data.sls")
        name, work = {
            "update": (f"{BRANCH}.lock", remote.fetch),
            "checkout": ("index.lock", remote.checkout),
        }[lock_type]
        leftover = Path(remote.gitdir, name)
        with start_waiting_git(data.parent, "log", "--stdin"):
            with start_waiting_git(data.parent, "update-ref", "--stdin") as writer:
                with holder(remote, lock_type, first=leftover.touch) as child:
                    data.write_text("half")
                    child.kill()
                work()
                work()
                assert leftover.exists()
                assert not lock_file(remote, lock_type).exists()
            work()
        assert not leftover.exists()
        assert data.read_text() == ("version: 1\n" if lock_type == "checkout" else "half")
        assert f"process {writer.pid} " in next(line for line in caplog.messages if "Kept" in line)
        assert not list(lock_file(remote).parent.glob(f"{lock_type}.*"))

    @pytest.mark.parametrize("detached", [False, True])
    def test_an_operators_git_and_its_lock_file_are_left_alone(self, cache, remote, detached):
        def fetch():
            if detached:
                os.chdir(remote.gitdir)
                os.system("git fetch > /dev/null 2>&1 &")
            else:
                git(remote.gitdir, "fetch")

        remote.fetch()
        with holder(remote) as child:
            child.kill()
        stall = Stall(remote.gitdir)
        cache.upstream.commit({})
        with Child(fetch):
            git_pids = stall.wait()
            assert is_free(remote)
            assert Path(remote.gitdir, f"{BRANCH}.lock").exists()
            assert all(map(is_running, git_pids))

    def test_an_orphan_that_a_subreaper_adopted_is_killed(self, scratch):
        cache = Cache(scratch, provider="gitpython")
        remote = cache.remote()
        remote.fetch()
        stall = Stall(remote.gitdir)
        cache.upstream.commit({})

        def supervise():
            become_subreaper()
            if fork() == 0:
                remote.fetch()
            signal.pause()

        with Child(supervise):
            git_pids = stall.wait()
            kill_all([int(lock_file(remote).read_text().split()[0])])
            assert cache.next_update_works(remote)
            assert not any(map(is_running, git_pids))

    def test_an_update_that_a_signal_interrupts_is_recovered(self, cache, remote):
        remote.fetch()
        with contextlib.suppress(SystemExit), remote.gen_lock():
            # This is left behind when an exception unwinds `subprocess.run`, which kills git.
            Path(remote.gitdir, f"{BRANCH}.lock").touch()
            raise SystemExit
        assert not lock_file(remote).exists()
        assert cache.next_update_works(remote)

    @pytest.mark.parametrize(
        ("provider", "target"),
        [
            (name, target)
            for name in WITH_CHECKOUTS
            for target in ("first checkout", "later checkout", "tag")
        ]
        # Stock's checkout of a commit id raises under pygit2.
        + [(name, "commit") for name in WITH_SUBPROCESSES if GITCLI_CHECKS_OUT],
    )
    @pytest.mark.parametrize("role", ["git_pillar", "winrepo"])
    def test_a_death_in_the_middle_of_a_checkout(self, scratch, role, provider, target):
        cache = Cache(scratch, role, provider)
        if target == "later checkout":
            cache.remote().checkout()
        commit = commit_fatal_files(cache)
        if target == "tag":
            cache.upstream.git("tag", "v1")
            cache.remotes[0] = f"v1 {cache.upstream.url}"
        elif target == "commit":
            cache.remotes[0] = f"{commit} {cache.upstream.url}"
        cache.remote().fetch()
        die_at_the_fatal_file(cache.remote())

        remote = cache.remote()
        tree = working_tree(remote)
        assert [(tree / name).exists() for name in "az"] == [True, False]
        (tree / "setup.exe").write_text("an operator's own")
        assert remote.checkout(fetch_on_fail=False)
        assert {name: (tree / name).read_text() for name in FATAL_FILES} == FATAL_FILES
        status = git(tree, f"--git-dir={remote.gitdir}", "--work-tree=.", "status", "--porcelain")
        assert status == ("?? setup.exe" if role == "winrepo" else "")

    @pytest.mark.parametrize(
        ("provider", "death"),
        [(name, "of all") for name in WITH_CHECKOUTS]
        + [(name, sig) for name in WITH_CHECKOUTS if name != "pygit2" for sig in ("KILL", "TERM")],
    )
    def test_half_a_checkout_is_undone_after_a_roll_back(self, scratch, provider, death):
        cache = Cache(scratch, provider=provider)
        remote = cache.remote()
        tree = Path(remote.checkout())
        before = sorted(os.listdir(tree))
        commit_fatal_files(cache)
        remote.fetch()
        if death == "of all":
            die_at_the_fatal_file(remote)
        else:
            kill_git = f"kill -{death} $PPID"
            assert Child(lambda: check_out_with_filter(remote, kill_git)).wait() == 0
        assert (tree / "data.sls").read_text() == "new"

        cache.upstream.git("reset", "--hard", "HEAD~")
        remote.fetch()
        assert remote.checkout() == str(tree)
        assert (tree / "data.sls").read_text() == "version: 1\n"
        assert sorted(os.listdir(tree)) == before

    @pytest.mark.parametrize("provider", [name for name in WITH_CHECKOUTS if name != "pygit2"])
    def test_a_checkout_that_outlives_its_holder_is_killed(self, scratch, provider):
        cache = Cache(scratch, provider=provider)
        commit_fatal_files(cache)
        remote = cache.remote()
        remote.fetch()
        stalled = scratch / "stalled"
        stall = f"echo $PPID > {stalled}; exec sleep 300"
        with Child(lambda: check_out_with_filter(remote, stall)) as child:
            git_pid = int(
                wait_for(lambda: stalled.exists() and stalled.read_text(), "git to stall")
            )
            child.kill()
            assert Path(remote.checkout(), "z").exists()
            assert not is_running(git_pid)

    def test_restoring_a_tree_keeps_lock_files_and_other_environments(self, scratch):
        cache = Cache(scratch, provider=WITH_CHECKOUTS[-1])
        cache.upstream.git("branch", "dev")
        cache.upstream.git("tag", "dev/one")
        cache.remotes[0] = f"__env__ {cache.upstream.url}"
        outer = cache.remote(pillarenv="dev")
        outer.checkout()
        inner = Path(cache.remote(pillarenv="dev/one").checkout())
        stray = working_tree(outer) / "stray"
        with holder(outer):
            with holder(outer, "checkout", first=stray.touch) as child:
                child.kill()
            outer.checkout()
            assert lock_file(outer).exists()
        assert not stray.exists()
        assert (inner / "data.sls").exists()

    def test_a_checkout_that_a_signal_interrupts_is_restored(self, remote):
        data = Path(remote.checkout(), "data.sls")
        with contextlib.suppress(SystemExit), remote.gen_lock("checkout"):
            data.write_text("half")
            raise SystemExit
        remote.checkout()
        assert data.read_text() == "version: 1\n"

    def test_salts_cleanup_on_sigterm_does_not_prevent_recovery(self, scratch):
        cache = Cache(scratch, "gitfs")
        remote = cache.remote()
        remote.fetch()

        def clean_up_as_on_sigterm():
            Path(remote.gitdir, f"{BRANCH}.lock").touch()
            if hasattr(salt.utils.gitfs, "gitfs_finalize_cleanup"):
                salt.utils.gitfs.gitfs_finalize_cleanup(cache.opts["cachedir"])

        with holder(remote, first=clean_up_as_on_sigterm) as child:
            child.kill(signal.SIGTERM)
        assert cache.next_update_works(remote)


class TestLocksOfOthers:
    def test_stock_and_we_keep_each_other_out(self, cache, remote):
        stock = cache.stock_remote()
        with holder(remote):
            assert not is_free(stock)
        assert is_free(remote)
        with holder(stock) as child:
            assert not is_free(remote)
            child.kill()
        assert is_free(remote)

    @pytest.mark.parametrize("lock_type", ["checkout", "mountpoint"])
    def test_stock_removes_the_update_lock_in_place_of_a_dead_one(self, cache, remote, lock_type):
        """docs/git-locks.md states this limit and its remedy."""
        stock = cache.remote(hotpath=False, git_pillar_global_lock=False)
        with holder(remote, lock_type) as child:
            child.kill()
        assert not is_free(stock, lock_type)
        cache.open(hotpath=False).clear_lock(lock_type=lock_type)
        assert is_free(stock, lock_type)

        with holder(remote, lock_type) as child:
            child.kill()
        with holder(remote), lock_file(remote).open() as ours:
            is_free(stock, lock_type)
            assert os.fstat(ours.fileno()).st_nlink == 0

    @pytest.mark.parametrize("content", ["{pid}", "{pid}\n{machine}\n"])
    def test_stocks_lock_is_reclaimed_once_its_process_is_gone(self, remote, machine, content):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            lock_file(remote).write_text(content.format(pid=process.pid, machine=machine))
            assert not is_free(remote)
        assert is_free(remote)

    def test_stocks_lock_is_reclaimed_from_a_process_younger_than_it(self, remote, machine):
        lock_file(remote).write_text(f"{os.getpid()}\n{machine}\n")
        backdate(lock_file(remote), 86400)
        assert is_free(remote)

    @pytest.mark.parametrize("mark", ["", "hotpath-lock 1 held\n"])
    def test_another_machines_lock_is_respected_under_a_global_lock(self, cache, remote, run, mark):
        lock_file(remote).write_text(f"{NO_PID}\nanother\n{mark}")
        assert run(salt.runners.git_pillar, "update") == {remote.id: False}
        assert not is_free(remote)
        assert is_free(cache.remote(git_pillar_global_lock=False))

    def test_a_file_that_we_cannot_write_is_reclaimed(self, cache, remote, machine):
        path = lock_file(remote)
        path.write_text(f"{NO_PID}\n{machine}\n")
        path.chmod(0o444)
        for folder in path.parents[: len(path.relative_to(cache.folder).parts)]:
            folder.chmod(0o777)

        def take_as_a_plain_user():
            if os.getuid() == 0:
                os.setuid(65534)
            assert is_free(remote)

        assert Child(take_as_a_plain_user).wait() == 0

    def test_a_folder_at_the_locks_path_is_reported_and_can_be_cleared(self, cache, remote):
        lock_file(remote).mkdir()
        with pytest.raises(GitLockError, match="Is a directory") as caught, remote.gen_lock():
            pass
        assert caught.value.errno == errno.EISDIR
        cache.open().clear_lock()
        assert is_free(remote)


class TestForksAndThreads:
    def test_a_child_does_not_keep_its_dead_parents_lock(self, remote):
        grandchild = FORK.RawValue("i")

        def leave_a_child():
            if fork() == 0:
                grandchild.value = os.getpid()
                signal.pause()

        with holder(remote, first=leave_a_child) as child:
            wait_for(lambda: grandchild.value, "the grandchild")
            child.kill()
            assert is_free(remote)
            assert is_running(grandchild.value)

    def test_a_child_neither_drops_nor_shares_its_parents_lock(self, remote):
        with contextlib.ExitStack() as stack:
            stack.enter_context(remote.gen_lock())

            def leave_the_block():
                stack.close()
                remote.clear_lock()
                assert not is_free(remote)

            assert Child(leave_the_block).wait() == 0
            assert not is_free(remote)
        assert is_free(remote)

    def test_a_thread_neither_takes_nor_clears_anothers_lock(self, remote):
        with remote.gen_lock(), ThreadPoolExecutor() as other:
            assert other.submit(remote.clear_lock).result() == ([], [])
            assert not other.submit(is_free, remote).result()

    def test_a_failure_releases_the_lock_and_nothing_leaks(self, remote):
        is_free(remote)
        descriptors = psutil.Process().num_fds()
        for _ in range(200):
            with contextlib.suppress(ValueError), remote.gen_lock():
                assert not is_free(remote)
                raise ValueError
        assert psutil.Process().num_fds() <= descriptors
        assert not lock_file(remote).exists()

    def test_never_two_holders_among_contenders_killed_at_random(self, cache, remote):
        inside = FORK.RawValue("i")  # The thread that entered last.
        turns, overlaps = FORK.RawArray("i", 3), FORK.RawValue("i")
        ours, stock, elsewhere = range(3)
        remotes = [remote, cache.stock_remote(), cache.remote()]
        remotes[elsewhere].mach_id = "another"  # Only this kind takes over its own locks.

        def take_turns(kind):
            thread_id = threading.get_native_id()
            while True:
                with contextlib.suppress(GitLockError), remotes[kind].gen_lock():
                    inside.value = thread_id
                    time.sleep(0.01)
                    overlaps.value += inside.value != thread_id
                    turns[kind] += 1
                time.sleep(0.02)

        def contend(kind):
            logging.disable()
            if kind == ours:
                threading.Thread(target=take_turns, args=[kind]).start()
            take_turns(kind)

        rng = random.Random(1)
        # Killed contenders stay zombies until the end, so stock considers them alive and leaves
        # their locks to us. Stock's own reclaiming can remove a live holder's file, which would
        # fail the test.
        with contextlib.ExitStack() as stack:

            def start(kind):
                return kind, stack.enter_context(Child(lambda: contend(kind))).pid

            contenders = [start(kind) for kind in (ours, ours, ours, stock, stock, elsewhere)]
            for _ in range(25):
                goal = sum(turns) + rng.randint(1, 4)
                wait_for(lambda goal=goal: sum(turns) >= goal, "progress", interval=0.005)
                holding = [(kind, pid) for kind, pid in contenders if pid == inside.value]
                kind, pid = rng.choice([*holding * 6, *contenders])
                os.kill(pid, signal.SIGKILL)
                contenders.remove((kind, pid))
                contenders.append(start(kind))
            wait_for(lambda: min(turns) > 0, "each kind to have had a turn")
        assert overlaps.value == 0


class TestOperators:
    @pytest.mark.parametrize("global_lock", [True, False])
    def test_a_manual_lock_holds_until_it_is_cleared(self, scratch, global_lock):
        cache = Cache(scratch, "gitfs", gitfs_global_lock=global_lock)
        assert Child(cache.open().lock).wait() == 0
        assert not is_free(cache.remote())
        assert not is_free(cache.stock_remote())
        cache.open().clear_lock()
        assert is_free(cache.remote())

    def test_the_output_matches_stock(self, cache):
        def transcript(pillar):
            return [step() for step in (pillar.lock,) * 2 + (pillar.clear_lock,) * 2]

        assert transcript(cache.open()) == transcript(cache.open(hotpath=False))

    @pytest.mark.parametrize("dead", [True, False])
    def test_clear_git_lock_clears_any_holder(self, cache, remote, run, dead):
        remote.lock()
        cleared, _ = cache.stock_remote().clear_lock()
        leftover = Path(remote.gitdir, "shallow.lock")
        with holder(remote, first=leftover.touch) as child:
            if dead:
                child.kill()
            assert run(salt.runners.cache, "clear_git_lock", "git_pillar") == {"cleared": cleared}
            assert leftover.exists() != dead
            assert is_free(remote)
        assert run(salt.runners.cache, "clear_git_lock", "git_pillar") == "No locks were removed"

    @pytest.mark.parametrize("hotpath", [True, False])
    def test_only_stocks_git_pillar_update_breaks_a_live_lock(self, cache, remote, run, hotpath):
        cache.opts["hotpath"] = hotpath
        with holder(remote):
            assert run(salt.runners.git_pillar, "update") == {remote.id: False}
            assert lock_file(remote).exists() == hotpath

    def test_a_process_that_cannot_open_a_lock_does_not_clear_it(self, remote):
        def clear_with_no_descriptors():
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
            assert remote.clear_lock() == ([], [])

        assert is_free(remote)  # Loads the modules while descriptors are available.
        with holder(remote):
            assert Child(clear_with_no_descriptors).wait() == 0
            assert lock_file(remote).exists()

    def test_a_skipped_update_names_the_holder_but_no_password(self, cache, caplog):
        cache.remotes[0] = "master https://me:hunter2@127.0.0.1/pillar.git"
        remote = cache.remote()
        with holder(remote) as child:
            backdate(lock_file(remote), 5000)
            assert remote.fetch() is False
        (warning,) = warnings_of(caplog, "saltext")
        assert f"process {child.pid} " in warning
        assert "has held it for 50" in warning
        assert "hunter2" not in warning
