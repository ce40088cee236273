"""Updates and garbage collection on a disk that is full, or nearly so."""

import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.git_history import BIG, History, noise, packs_of, served
from tests.support.git_provider import TRANSPORT_VARIABLE, Files

pytestmark = pytest.mark.oldest_and_newest


class Disk:
    """A small filesystem for a cache, whose free space can be set. It needs a mount namespace."""

    PAGE = os.sysconf("SC_PAGE_SIZE")

    def __init__(self, path):
        self.path = path
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", path], check=True)

    def set_free_pages(self, pages=None):
        """Fill the disk until `pages` are free. With None, remove the filling."""
        with open(self.path / "filler", "wb") as filler:
            if pages is not None:
                free = os.statvfs(self.path).f_bavail
                os.posix_fallocate(filler.fileno(), 0, (free - pages) * self.PAGE)


class Log(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.lines = []
        logging.getLogger("saltext.hotpath").addHandler(self)

    def emit(self, record):
        self.lines.append(record.getMessage())

    def take(self):
        text, self.lines = "\n".join(self.lines), []
        return text


def update_runs_out_of_room_at_each_step(repo, disk, files, log):
    repo.push("master", "master", count=100)
    last, failures = files.read("a"), 0
    for pages in range(100):
        disk.set_free_pages(pages)
        files.update()
        if files.read("a") == repo.text():
            break
        failures += 1
        assert files.read("a") == last
        assert files.cached("incoming", "pack_", "draft") == []
        text = log.take()
        assert "No space left" in text or "is the disk full" in text, text
        assert str(files.cache) in text, text
    assert 5 < failures < 100


def pruning_has_no_room(repo, disk, files, log):
    repo.push("big", "master", files={"dropped": noise(1, 4 * BIG)})
    disk.set_free_pages()
    files.update()
    repo.git("branch", "--delete", "--force", "big")
    for _ in range(10):
        repo.push("master", "master")
        disk.set_free_pages(BIG // 2 // disk.PAGE)
        files.update()
        assert (files.read("a"), files.envs()) == (repo.text(), ["base"])
        text = log.take()
        assert "could not be repacked" in text, text
        assert str(files.cache) in text, text
        assert "Error occurred" not in text, text
        assert len(packs_of(files)) <= 8
    repo.push("master", "master")
    disk.set_free_pages()
    files.update()
    assert files.disk_use() < 2 * BIG


def merge_runs_out_of_room(repo, disk, files, log):
    for seed in range(2, 10):
        repo.push("master", "master", files={str(seed): noise(seed, BIG // 4)})
        disk.set_free_pages(BIG // 2 // disk.PAGE)
        files.update()
        assert files.read("a") == repo.text()
        assert files.cached("incoming", "pack_", "draft") == []
    text = log.take()
    assert "could not be repacked: cannot extend packfile" in text, text
    assert "Error occurred" not in text, text
    repo.push("master", "master")
    disk.set_free_pages()
    files.update()
    assert len(packs_of(files)) <= 8


@pytest.mark.parametrize(
    ("transport", "via"), [("file", "builtin"), ("git", "builtin"), ("git", "git")]
)
def test_a_full_disk_fails_an_update_cleanly_and_gc_never_fails_one(
    scratch, monkeypatch, transport, via
):
    monkeypatch.setenv(TRANSPORT_VARIABLE, via)
    namespace = ["unshare", "--map-root-user", "--mount"]
    command = [*namespace, sys.executable, "-m", __name__, scratch, transport]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def main(folder, transport):
    repo, disk, log = History(folder / "repo"), Disk(folder / "disk"), Log()
    repo.push("master", files={"kept": noise(0)})
    with served(folder, transport) as url:
        files = Files(disk.path, [url])
        update_runs_out_of_room_at_each_step(repo, disk, files, log)
        pruning_has_no_room(repo, disk, files, log)
        merge_runs_out_of_room(repo, disk, files, log)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
