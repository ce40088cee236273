"""Pillar's snapshots and gitfs's unpacked files: sharing, repair, and serving on a full disk."""

import contextlib
import fcntl
import gc
import hashlib
import logging
import os
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.support.git import Repository, pillar_files
from tests.support.git_locks import FORK
from tests.support.git_provider import Files, Pillars, files_under, remote
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

F_OFD_SETLK = 37
FILLER = {f"d{number % 3}/f{number}": str(number) for number in range(12)}


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {**pillar_files(n=1), **FILLER})


def folder_of(pillars, pillarenv=None):
    pillar = pillars.open(pillarenv)
    pillar.checkout()
    (folder,) = pillar.pillar_dirs
    return Path(folder)


def inodes(folder):
    return {name: (folder / name).stat().st_ino for name in files_under(folder)}


def snapshots(pillars):
    return [path for path in pillars.cache.glob("*/*/*/snapshots/*") if path.is_dir()]


def test_a_snapshot_outlasts_pushes_that_do_not_change_it(scratch):
    repo = Repository(scratch / "repo", {"p/a": "1", "states/b": "1"})
    pillars = Pillars(scratch, [remote(repo.url, root="p")])
    before = folder_of(pillars)
    repo.git("branch", "other")
    repo.commit({"states/b": "2"})
    assert pillars.update()
    assert folder_of(pillars) == before
    assert files_under(before.parent) == {"p/a": "1"}


def test_a_snapshot_shares_unchanged_files_and_then_replaces_the_last(scratch, repo):
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    old = folder_of(pillars)
    before = inodes(old)
    repo.commit(pillar_files(n=2))
    pillars.update()
    assert inodes(old) == before
    after = inodes(folder_of(pillars))
    assert [name for name in after if after[name] != before[name]] == ["data.sls"]
    assert not old.exists()

    repo.git("checkout", "--quiet", "-b", "dev")
    repo.commit({"more": ""})
    assert inodes(folder_of(pillars, "dev")).items() > after.items()
    repo.git("update-ref", "-d", "refs/heads/dev")
    pillars.update()
    assert len(snapshots(pillars)) == 1


def test_workers_that_start_together_write_one_snapshot(scratch, repo):
    def read():
        pillar = pillars.open()
        start.wait(60)
        pillar.checkout()
        folders.put(*pillar.pillar_dirs)

    repo.commit({f"many/{number}": str(number) for number in range(500)})
    pillars = Pillars(scratch, [repo.url])
    pillars.update()
    start, folders = FORK.Barrier(4), FORK.Queue()
    readers = [FORK.Process(target=read, daemon=True) for _ in range(4)]
    for reader in readers:
        reader.start()
    assert len({folders.get(timeout=120) for _ in readers}) == 1
    for reader in readers:
        reader.join(60)


DAMAGES = {
    "same size": lambda folder: (folder / "d0/f0").write_text("x"),
    "file gone": lambda folder: (folder / "d0/f0").unlink(),
    "unreadable": lambda folder: (folder / "d0/f0").chmod(0),
    "folder gone": lambda folder: shutil.rmtree(folder / "d0"),
    "inventory": lambda folder: os.truncate(folder.parent / "inventory", 100),
    "all gone": lambda folder: shutil.rmtree(folder.parent.parent),
}


@pytest.mark.parametrize("then_push", [False, True])
@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_is_repaired_and_not_linked_into_the_next_snapshot(scratch, repo, damage, then_push):
    pillars = Pillars(scratch, [repo.url])
    reader = pillars.open()
    reader.checkout()
    DAMAGES[damage](Path(*reader.pillar_dirs))
    if then_push:
        repo.commit(pillar_files(n=2))
        pillars.update()
    folder = folder_of(pillars)
    assert files_under(folder) == files_under(repo.path)
    assert (folder / "d0/f0").stat().st_mode & 0o400
    del reader
    pillars.update()
    assert snapshots(pillars) == [folder.parent]


@pytest.mark.parametrize("removed", ["*", "top.sls"])
def test_a_snapshot_that_loses_files_during_a_compile_is_an_error(scratch, repo, removed):
    # The first remote's template removes files of the second, which has not been rendered yet.
    script = f"cd {scratch}/cache/hotpath/*/*/*/snapshots/*/files/d0/.. && rm -r {removed}"
    first = Repository(scratch / "first", pillar_files(first=1))
    first.commit({"data.sls": f"{{% do salt['cmd.shell']({script!r}) %}}\nfirst: 1"})
    pillars = Pillars(scratch, [first.url, repo.url], git_pillar_includes=False)
    pillar = pillars.compile()
    (error,) = pillar.pop("_errors")
    assert pillar == {"first": 1}
    assert repo.url in error
    assert "during the compile" in error


def kernel_locks(file):
    """Return the kind and the mode of each lock on `file` that this process holds."""
    found = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.path.samefile(f"/proc/self/fd/{descriptor}", file):
                flags = fcntl.fcntl(int(descriptor), fcntl.F_GETFL)
                lines = Path(f"/proc/self/fdinfo/{descriptor}").read_text().splitlines()
                locks = (line.split() for line in lines if line.startswith("lock:"))
                found += [(fields[2], fields[4], flags & os.O_ACCMODE) for fields in locks]
    return found


def test_a_pin_is_a_lock_that_nfs_shares_and_ends_with_its_compile(scratch, repo):
    pillars = Pillars(scratch, [repo.url])
    reader = pillars.open()
    reader.checkout()
    (pins,) = pillars.cache.rglob("pins")
    assert pins.is_file()
    assert kernel_locks(pins) == [("OFDLCK", "READ", os.O_RDWR)]

    del reader
    gc.disable()
    try:
        assert pillars.compile() == {"n": 1}
        assert kernel_locks(pins) == []
    finally:
        gc.enable()


def test_other_threads_run_while_a_snapshot_is_awaited(scratch, repo):
    pillars = Pillars(scratch, [repo.url])
    snapshot = folder_of(pillars).parent
    shutil.rmtree(snapshot)
    pins, reader = snapshot.with_name("pins"), pillars.open()
    thread = threading.Thread(target=reader.checkout)
    with pins.open("r+") as writer:
        fcntl.fcntl(writer, F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
        thread.start()
        frames = sys._current_frames
        wait_for(lambda: frames()[thread.ident].f_code.co_name == "_newest", "the wait")
        assert not reader.pillar_dirs
    thread.join(60)
    assert files_under(*reader.pillar_dirs) == files_under(repo.path)


def test_the_last_snapshot_is_served_if_the_repository_is_lost_too(scratch, repo, caplog):
    pillars = Pillars(scratch, [repo.url])
    assert pillars.compile() == {"n": 1}
    repo.commit(pillar_files(n=2))
    pillars.update()
    shutil.rmtree(repo.path)
    shutil.rmtree(*pillars.cache.rglob("repo-*"))
    assert pillars.compile() == {"n": 1}
    assert "last good commit" in caplog.text


def add_legacy_snapshot(pillars, repo):
    """Add a snapshot of the legacy layout to a cache that has been updated."""
    (manifest,) = pillars.cache.rglob("manifest")
    generation = manifest.read_text().split("edition ")[1].split()[0]
    layout = 'Layout { root: "", mountpoint: "", label: "None " }'
    key = hashlib.sha256(f"{repo.git('rev-parse', 'HEAD')} {layout} false".encode()).hexdigest()
    folder = manifest.with_name(f"tree-{generation}-{key[:24]}")
    shutil.copytree(repo.path, folder / "files", ignore=shutil.ignore_patterns(".git"))
    sizes = "".join(f"{len(text)} {name}\0" for name, text in files_under(repo.path).items())
    (folder / "seal").write_text(f"hotpath-git-seal 1\0{sizes}end")
    return folder


def test_unpacked_files_outlast_updates_until_no_ref_has_them(scratch, repo):
    files = Files(scratch, [repo.url])
    kept = Path(files.server.find_file("top.sls", "base")["path"])
    # This is the folder's name in the legacy layout.
    kept.parent.rename(kept.parent.with_name("blobs-0123"))
    for number in range(8):
        repo.commit({"big": str(number) * 300_000})
        files.update()
        assert kept.is_file()
        assert files.read("big") == str(number).encode() * 300_000
    assert files.cached("blobs") == ["blobs"]
    assert sum(path.stat().st_size for path in kept.parent.iterdir()) < 1_000_000


@contextlib.contextmanager
def filled(disk, free=0):
    """Fill a tmpfs until `free` bytes are left. If that is 0, use up its inodes too."""
    filler = disk / "filler"
    filler.mkdir()
    stats = os.statvfs(disk)
    (filler / "bytes").write_bytes(bytes(stats.f_bavail * stats.f_frsize - free))
    for number in range(0 if free else os.statvfs(disk).f_favail):
        (filler / str(number)).touch()
    yield
    shutil.rmtree(filler)


def after_a_push_to_another_branch(disk, repo, warnings):
    pillars = Pillars(disk, [remote(repo.url, name="a"), remote(repo.url, mountpoint="m")])
    assert pillars.compile() == {"n": 1}
    repo.git("branch", "other")
    with filled(disk, free=400_000):
        assert pillars.update()
    with filled(disk):
        assert pillars.compile() == {"n": 1}
    assert not warnings


def after_a_push_that_does_not_fit(disk, repo, warnings):
    pillars = Pillars(disk, [repo.url])
    assert pillars.compile() == {"n": 1}
    repo.commit({**pillar_files(n=2), "big": "0" * 1_000_000})
    with filled(disk, free=400_000):
        assert pillars.update()
        assert pillars.compile() == {"n": 1}
        assert len(snapshots(pillars)) == 1
    with filled(disk):
        pillars.update()
        assert pillars.compile() == {"n": 1}
    assert all(
        phrase in warnings[0] for phrase in ("last good commit", "No space left", "/files/big")
    )
    assert pillars.compile() == {"n": 2}


def after_an_upgrade(disk, repo, _):
    pillars = Pillars(disk, [repo.url])
    pillars.update()
    old = add_legacy_snapshot(pillars, repo)
    pillars.update()
    with filled(disk):
        assert pillars.compile() == {"n": 1}
    assert pillars.compile() == {"n": 1}
    pillars.update()
    assert not old.exists()


def with_gitfs(disk, repo, _):
    files = Files(disk, [repo.url])
    assert files.read("d0/f0") == b"0"
    repo.commit({"new": "new"})
    files.update()
    with filled(disk):
        files.update()
        assert Path(files.server.find_file("d0/f0", "base")["path"]).read_text() == "0"
        assert [files.read(path) for path in ("d0/f0", "d1/f1", "new")] == [b"0", b"1", b"new"]


def test_on_a_full_disk(scratch):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-m", __name__, scratch]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def run_on_small_disks(top):
    handler = Warnings()
    logging.getLogger("saltext.hotpath").addHandler(handler)
    scenarios = after_a_push_to_another_branch, after_a_push_that_does_not_fit, after_an_upgrade
    for scenario in (*scenarios, with_gitfs):
        disk = top / scenario.__name__
        disk.mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=400", "tmpfs", disk], check=True
        )
        handler.messages.clear()
        repo = Repository(disk.with_suffix(".git"), {**pillar_files(n=1), **FILLER})
        scenario(disk, repo, handler.messages)


if __name__ == "__main__":
    run_on_small_disks(Path(sys.argv[1]))
