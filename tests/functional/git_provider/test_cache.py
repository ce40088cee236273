"""The cache recovers from damage and crashes, stays small, and is imported from stock's."""

import functools
import hashlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest

from tests.support.git import PROVIDERS, Repository, git
from tests.support.git_locks import FORK, Child, lose_kernel_locks
from tests.support.git_provider import Files, Pillars, remote
from tests.support.git_servers import HOST, GitDaemon, Relay
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"a": "1", "b": random.Random(0).randbytes(200_000)})


def start_child(work):
    child = FORK.Process(target=work, daemon=True)
    child.start()
    return child


def leftovers(files):
    return files.cached("incoming", "pack_", "draft", "update.lk")


def corrupt_silently(path):
    """Damage a file as a bad disk does, with no change to its size or time."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(b"scribble")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("pattern", ["manifest", "*.pack", "*.idx", "HEAD", "packed-refs", "*"])
@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 0)], ids=["rm", "empty"]
)
def test_a_damaged_cache_is_healed_by_the_next_update(scratch, repo, pattern, damage):
    files = Files(scratch, [repo.url])
    assert files.read("a") == b"1"
    matches = [path for path in files.cache.rglob(pattern) if path.is_file()]
    assert matches
    for path in matches:
        path.chmod(0o600)
        damage(path)
    files.update()
    assert files.read("b") == (repo.path / "b").read_bytes()
    assert len(list(files.cache.rglob("*.pack"))) == 1


def test_damage_that_only_a_reader_sees_is_an_error_and_then_healed(scratch, repo):
    files = Files(scratch, [repo.url])
    (pack,) = files.cache.rglob("*.pack")
    pack.chmod(0o600)
    corrupt_silently(pack)
    with pytest.raises(OSError, match="damaged"):
        files.read("b")
    files.update()
    assert files.read("b") == (repo.path / "b").read_bytes()


@pytest.mark.usefixtures("git_transport")
def test_a_download_that_is_killed_leaves_nothing(scratch, repo):
    with GitDaemon(scratch) as daemon, Relay(daemon.port, 20_000) as relay:
        files = Files(scratch, [f"git://{HOST}:{relay.port}/repo"], update=False)
        child = start_child(files.update)
        wait_for(lambda: files.cached("pack_", "tmp_pack_"), "a temporary pack")
        child.kill()
        child.join()
        relay.rate = None
        files.update()
    assert files.read("a") == b"1"
    assert leftovers(files) == []


@pytest.mark.usefixtures("git_transport")
def test_a_kill_at_any_instant_leaves_a_whole_commit_and_is_healed(scratch, repo):
    files, rng = Files(scratch, [repo.url]), random.Random(0)
    for number in range(2, 14):
        repo.commit({"a": str(number), "b": rng.randbytes(60_000)})
        child = start_child(files.update)
        wait_for(
            lambda updater=child: leftovers(files) or not updater.is_alive(),
            "the update",
            interval=0,
        )
        time.sleep(rng.random() * 0.02)
        child.kill()
        child.join()
        assert int(files.read("a")) in (number - 1, number)
        files.update()
        assert int(files.read("a")) == number
        assert leftovers(files) == []
        assert len(list(files.cache.rglob("repo-*"))) == 1


@pytest.mark.usefixtures("git_transport")
def test_with_no_space_the_last_commit_is_served_and_nothing_is_left_behind(scratch, repo):
    def update_without_space():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        files.update()
        assert (files.read("a"), files.read("b")) == (b"1", before)

    files, before = Files(scratch, [repo.url]), (repo.path / "b").read_bytes()
    repo.commit({"a": "2", "b": os.urandom(100_000)})
    (child := start_child(update_without_space)).join()
    assert child.exitcode == 0
    assert leftovers(files) == []
    files.update()
    assert files.read("a") == b"2"


def test_commits_cost_no_descriptors_and_little_disk(scratch, repo):
    repo.git("tag", "--annotate", "--message=x", "v1")
    files = Files(scratch, [repo.url])
    descriptors, disk = psutil.Process().num_fds(), files.disk_use()
    for number in range(40):
        repo.commit({"a": str(number)})
        files.update()
        assert files.read("a") == str(number).encode()
    assert psutil.Process().num_fds() <= descriptors + 8
    assert len(list(files.cache.rglob("*.pack"))) <= 8
    assert files.disk_use() < disk + 40_000
    assert files.read("a", repo.git("rev-parse", "HEAD~35")) == b"4"


def test_readers_are_not_disturbed_by_updates_that_repack(scratch, repo):
    def read():
        for _ in range(1_000_000):
            assert files.files() in (["a", "b"], ["a", "b", "done"])
            digest = files.server.file_hash({"path": "b", "saltenv": "base"})["hsum"]
            assert digest in digests
            if files.read("done"):
                return
        pytest.fail("the last commit never came")

    contents = [(repo.path / "b").read_bytes(), *(os.urandom(100_000) for _ in range(12))]
    digests = {hashlib.sha256(content).hexdigest() for content in contents}
    files = Files(scratch, [repo.url])
    reader = start_child(read)
    for content in contents[1:]:
        repo.git("reset", "--quiet", "--hard", repo.git("rev-list", "--max-parents=0", "HEAD"))
        repo.commit({"b": content})
        files.update()
    repo.commit({"done": "yes"})
    files.update()
    reader.join(120)
    assert reader.exitcode == 0


def test_what_the_remote_drops_leaves_the_disk(scratch, repo):
    small = Files(scratch / "small", [repo.url]).disk_use()
    repo.git("checkout", "--quiet", "-b", "big")
    repo.commit({"c": os.urandom(1_000_000)})
    files = Files(scratch, [repo.url])
    assert files.read("c", "big")
    repo.git("checkout", "--quiet", "master")
    repo.git("branch", "-D", "big")
    files.update()
    assert files.disk_use() < small * 1.1
    assert Files(scratch, []).disk_use() == 0


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_switch_serves_at_once_with_the_remote_down(scratch, repo, provider):
    def serves(version):
        files = Files(scratch, [repo.url], update=False)
        assert files.read("a") == version.encode()
        files.update()
        assert files.read("a") == version.encode()

    away = scratch / "away"
    for version in ("2", "3"):
        repo.commit({"a": version})
        Files(scratch, [repo.url], gitfs_provider=provider)
        stock = contents_of(scratch / "cache/gitfs")
        repo.path.rename(away)
        (restarted := start_child(functools.partial(serves, version))).join()
        assert restarted.exitcode == 0
        assert contents_of(scratch / "cache/gitfs") == stock
        away.rename(repo.path)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_switch_serves_though_stocks_last_fetch_failed(scratch, repo, provider):
    stock = Files(scratch, [repo.url], gitfs_provider=provider)
    stock.update()
    shutil.rmtree(repo.path)
    stock.update()
    assert Files(scratch, [repo.url]).read("a") == b"1"


def test_without_kernel_locks_stock_serves_and_one_warning_says_why(scratch, repo, caplog):
    def serve():
        lose_kernel_locks()
        assert Files(scratch, [repo.url]).read("a") == b"1"
        assert caplog.text.count("has no kernel locks") == 1

    assert Child(serve).wait() == 0


@pytest.mark.parametrize("provider", PROVIDERS)
def test_pillar_is_imported_from_stock_too(scratch, provider):
    repo = Repository(scratch / "repo", {"a": "1"}, branch="dev")
    remotes = [f"__env__ {repo.url}", f"dev {repo.url}"]
    stock = Pillars(scratch, remotes, git_pillar_provider=provider).trees("dev")
    shutil.rmtree(repo.path)
    assert Pillars(scratch, remotes).trees("dev") == stock == [("dev", {"a": "1"})] * 2


@pytest.mark.usefixtures("git_transport")
def test_history_that_a_shallow_stock_cache_lacks_is_fetched(scratch, repo):
    first = repo.git("rev-parse", "HEAD")
    repo.commit({"a": "2"})
    with GitDaemon(scratch) as daemon:
        # This is the shallow clone that gitcli would leave.
        url, clone = f"{daemon.url}/repo", scratch / "cache/gitfs/states/_"
        git(scratch, "init", "--bare", clone)
        git(clone, "remote", "add", "origin", url)
        git(clone, "fetch", "--depth=1", "origin")
        files = Files(scratch, [remote(url, name="states")], update=False)
        assert files.read("a") == b"2"
        files.update()
    assert files.read("a", first) == b"1"


@pytest.mark.parametrize("provider", [name for name in PROVIDERS if name != "pygit2"])
@pytest.mark.parametrize("depth", [0, 1])
def test_git_builds_on_the_cache_of_a_stock_provider_that_runs_git(scratch, repo, provider, depth):
    first = repo.git("rev-parse", "HEAD")
    repo.commit({"a": "2"})
    repo.git("tag", "--annotate", "--message=x", "v1")
    Files(scratch, [repo.url], gitfs_provider=provider)
    repo.commit({"a": "3"})
    files = Files(scratch, [remote(repo.url, depth=depth)], False, hotpath_git_transport="git")
    assert (files.read("a"), files.read("a", "v1")) == (b"2", b"2")
    files.update()
    assert (files.read("a"), files.read("a", first)) == (b"3", b"1")


def test_stocks_cache_of_another_url_is_not_imported(scratch, repo):
    Files(scratch, [remote(repo.url, name="states")], gitfs_provider="pygit2")
    assert Files(scratch, [remote(f"{scratch}/none", name="states")]).files() == []


PROGRAM = """
import os, pathlib, sys
{before}
from tests.support.git_provider import Files
folder = pathlib.Path(sys.argv[1])
files = Files(folder, [f"file://{{folder}}/repo"], hotpath=False, **{opts})
print(files.read("a"), files.cache.exists(), "saltext.hotpath._native" in sys.modules, flush=True)
os.system("echo ${{SSL_CERT_FILE-unset}}")
"""
NAMED = {"gitfs_provider": "hotpath"}


@pytest.mark.parametrize(
    ("before", "opts", "printed"),
    [
        ("", {}, "b'1' False False"),
        ("sys.modules['pygit2'] = None; os.environ['PATH'] = ''", NAMED, "b'1' True True\nunset"),
        ("sys.modules['saltext.hotpath._native'] = None", NAMED, "b'1' False True"),
    ],
    ids=["off", "on", "stood down"],
)
def test_a_new_process_loads_the_native_module_only_if_the_part_is_on(
    scratch, repo, before, opts, printed
):
    env = {name: value for name, value in os.environ.items() if not name.startswith("SSL_CERT")}
    command = [sys.executable, "-c", PROGRAM.format(before=before, opts=opts), scratch]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.stdout.startswith(printed), done.stderr
