"""What ``salt/hotpath/git/updated`` says, from a real update to the forwarder's call of the bus."""

import os
import shutil

import pytest
import salt.utils.gitfs
import salt.utils.msgpack

from saltext.hotpath._core import alerts
from saltext.hotpath._monitoring import git_changes
from tests.support.git import Repository, pillar_files
from tests.support.git_provider import Files, Pillars, link, master_opts, plumb, remote
from tests.support.git_signing import SshKey
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest


class Bus:
    def __init__(self, folder):
        self.config = {"sock_dir": str(folder / "s")}
        self.opts = master_opts(folder, **self.config)
        self.spool = alerts.spool(self.opts)
        self.spool.mkdir(parents=True)

    def events(self):
        sent = []

        def has_sent_all():
            git_changes.deliver(self.opts, lambda data, _: not sent.append(data))
            return not list(self.spool.glob("*.change"))

        wait_for(has_sent_all, "the events")
        return sent

    def after_update(self, server):
        """Return the refs of an update's one event, by saltenv."""
        server.update()
        (event,) = self.events()
        refs = {ref["saltenv"]: ref for ref in event["refs"]}
        assert len(refs) == len(event["refs"])
        return refs

    def paths(self, server):
        refs = self.after_update(server)
        assert not any(ref["truncated"] for ref in refs.values())
        return {saltenv: ref["paths"] for saltenv, ref in refs.items()}


@pytest.fixture
def bus(scratch):
    return Bus(scratch)


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"a": "1", "srv/b": "1", "srv/c": "1"})


@pytest.fixture
def serve(scratch, bus, repo):
    """Return a function that starts gitfs on `repo`, and drops the event of the first fetch."""

    def start(opts=None, **options):
        files = Files(scratch, [remote(repo.url, **options)], **bus.config, **(opts or {}))
        bus.events()
        return files

    return start


def test_each_change_is_one_event_in_order(scratch, bus, repo):
    commits = [None, repo.git("rev-parse", "HEAD")]
    files = Files(scratch, [remote(repo.url, name="states")], **bus.config)
    for change in ({"a": "2"}, {"a": None, "renamed": "2"}, {"a/now-a-folder": ""}, {}):
        commits.append(repo.commit(change))
        files.update()
        files.update()
    events = bus.events()
    assert all(event.pop("time") for event in events)
    paths = [["a", "srv/b", "srv/c"], ["a"], ["a", "renamed"], ["a/now-a-folder"], []]
    subject = {"role": "gitfs", "remote": repo.url, "name": "states", "truncated": False}
    ref = {"ref": "master", "saltenv": "base", "truncated": False}
    assert events == [
        {**subject, "refs": [{**ref, "old": old, "new": new, "paths": changed}]}
        for old, new, changed in zip(commits, commits[1:], paths)
    ]


def test_paths_are_those_of_each_saltenv(bus, repo, serve):
    whole = {"whole": [{"ref": "master"}, {"root": ""}, {"mountpoint": ""}]}
    files = serve(root="srv", mountpoint="salt://m", saltenv=[whole])
    repo.commit({"a": "2", "srv/b": "2", os.fsdecode(b"srv/\xff"): ""})
    assert bus.paths(files) == {"base": ["m/b"], "whole": ["a", "srv/b"]}
    (repo.path / "a").chmod(0o755)
    repo.commit({})
    assert bus.paths(files) == {"base": [], "whole": ["a"]}


def test_only_refs_that_are_served_count(bus, repo, serve):
    files = serve(base="HEAD", saltenv_blacklist=["wip*"])
    first = repo.git("rev-parse", "HEAD")
    repo.git("branch", "wip1")
    files.update()
    assert bus.events() == []
    repo.git("branch", "dev")
    second = repo.commit({"a": "2"})
    refs = bus.after_update(files)
    assert {name: (ref["ref"], ref["old"], ref["new"]) for name, ref in refs.items()} == {
        "base": ("master", first, second),
        "dev": ("dev", None, first),
    }
    repo.git("tag", "dev")  # The branch hides it.
    files.update()
    assert bus.events() == []
    repo.git("branch", "-D", "dev")
    assert bus.paths(files) == {"dev": ["a"]}
    repo.git("tag", "-d", "dev")
    deleted = bus.after_update(files)["dev"]
    assert (deleted["new"], deleted["paths"]) == (None, ["a", "srv/b", "srv/c"])


@pytest.mark.parametrize("option", ["fallback", "all_saltenvs"])
def test_a_ref_that_serves_any_saltenv(bus, repo, serve, option):
    files = serve(**{option: "master"})
    repo.commit({"a": "2"})
    assert bus.paths(files) == {"base": ["a"], "*": ["a"]}


def test_force_pushes_are_compared_although_the_old_commit_is_pruned(bus, repo, serve):
    files = serve(depth=1)
    for _ in range(4):
        (repo.path / "a").write_bytes(os.urandom(300_000))
        repo.git("commit", "--all", "--amend", "--message", "Again")
        assert bus.paths(files) == {"base": ["a"]}


def test_changes_behind_links(bus, repo, serve):
    repo.commit({f"srv/{name}": "1" for name in ("v7/x", "v7/same", "v8/x", "v8/same")})
    links = {"app/current": "../v7", "alias": "b", "v7/loop": "..", "out": "../other"}
    link(repo, {f"srv/{name}": target for name, target in links.items()})
    files = serve(root="srv")
    repo.commit({"srv/v7/x": "2", "srv/b": "2", "other/secret": ""})
    assert bus.paths(files) == {"base": ["alias", "app/current/x", "b", "v7/x"]}
    (repo.path / "srv/app/current").unlink()
    link(repo, {"srv/app/current": "../v8", "srv/new/later": "../c"})
    changed = ["app/current", "app/current/loop", "app/current/x", "new/later"]
    assert bus.paths(files) == {"base": changed}
    repo.commit({"srv/c": "2"})
    assert bus.paths(files) == {"base": ["c", "new/later"]}
    (index,) = files.cache.glob("*/gitfs/*/links")
    index.write_bytes(index.read_bytes()[:-3])
    repo.commit({"srv/c": "3"})
    assert bus.paths(files) == {"base": ["c", "new/later"]}


def test_submodules_count_also_when_they_arrive_late(scratch, bus, repo, serve):
    def record(commit):
        repo.git("update-index", "--add", "--cacheinfo", f"160000,{commit},sub")
        repo.git("commit", "--message", "Submodule")

    module = Repository(scratch / "away", {"x": "1", "y": "1"})
    repo.commit({".gitmodules": f'[submodule "sub"]\npath = sub\nurl = {scratch}/module\n'})
    record(module.git("rev-parse", "HEAD"))
    files = serve({"hotpath_git_submodules": True})
    module.path = module.path.rename(scratch / "module")
    assert bus.paths(files) == {"base": ["sub/x", "sub/y"]}
    record(module.commit({"x": "2"}))
    assert bus.paths(files) == {"base": ["sub/x"]}


def test_passing_a_bound_is_flagged(bus, repo, serve):
    files = serve(root="srv")
    repo.commit({"srv/b": "2", **{f"many/{number}": "" for number in range(1001)}})
    assert bus.paths(files) == {"base": ["b"]}

    repo.git("mv", "many", "srv")
    repo.commit({})
    ref = bus.after_update(files)["base"]
    assert (len(ref["paths"]), ref["truncated"]) == (1000, True)

    head = repo.commit({"srv/b": "3"})
    tags = "".join(f"create refs/tags/a{number} {head}\n" for number in range(101))
    plumb(repo, "update-ref", "--stdin", stdin=tags.encode())
    files.update()
    bus.opts["max_event_size"] = 40_000
    (event,) = bus.events()
    assert (len(event["refs"]), event["truncated"]) == (100, True)
    assert (event["refs"][0]["paths"], event["refs"][0]["truncated"]) == (["b"], False)
    assert len(salt.utils.msgpack.packb(event)) < 21_000


def test_a_damaged_cache_is_flagged(bus, repo, serve):
    files = serve()
    shutil.rmtree(next(files.cache.glob("*/gitfs/*/repo-*")))
    repo.commit({"a": "2"})
    assert bus.after_update(files)["base"]["truncated"]


def test_a_full_spool_ends_with_one_flagged_event(bus, repo, serve):
    files = serve()
    for number in range(1000):
        (bus.spool / f"{number}.other").touch()
    for text in "23":
        repo.commit({"a": text})
        files.update()
    assert [(event["refs"], event["truncated"]) for event in bus.events()] == [([], True)]


def test_the_next_update_settles_the_records_of_a_killed_one(bus, repo, serve):
    files = serve()
    repo.commit({"a": "2"})
    files.update()
    (record,) = bus.spool.iterdir()
    manifest = next(files.cache.glob("*/gitfs/*/manifest")).read_text()
    generation = manifest.partition("edition ")[2].split()[0]
    shutil.copy(record, bus.spool / f"1{record.stem}.never-published.pending")
    record.rename(record.with_suffix(f".{generation}.pending"))
    assert bus.events() == []
    assert bus.paths(files) == {"base": ["a"]}
    assert list(bus.spool.iterdir()) == []


def test_a_record_waits_for_the_bus_and_a_bad_one_holds_up_nothing(bus, repo, serve):
    files = serve()
    (bus.spool / "0.change").write_bytes(b"\xc1")
    repo.commit({"a": "2"})
    files.update()
    tries = []
    wait_for(
        lambda: git_changes.deliver(bus.opts, lambda *call: tries.append(call)) or tries, "a try"
    )
    assert bus.paths(files) == {"base": ["a"]}


def test_each_pillar_entry_of_a_cache_is_told_whichever_one_fetched(scratch, bus, repo):
    link(repo, {"srv/shared": "../a"})
    one = remote(f"master {repo.url}", name="one", root="srv", env="prod")
    two = remote(f"master {repo.url}", name="two", mountpoint="m")
    pillars = Pillars(scratch, [one], ext_pillar=[{"git": [one]}, {"git": [two]}], **bus.config)
    pillars.update()
    bus.events()
    repo.commit({"a": "2"})
    repo.git("branch", "unused")
    pillars.update()
    found = [
        (event["role"], event["name"], ref["saltenv"], ref["paths"])
        for event in bus.events()
        for ref in event["refs"]
    ]
    assert found == [
        ("git_pillar", "one", "prod", ["shared"]),
        ("git_pillar", "two", "base", ["m/a", "m/srv/shared"]),
    ]


def test_a_branch_that_a_compile_fetches_is_announced(scratch, bus):
    repo = Repository(scratch / "repo", pillar_files(a=1))
    pillars = Pillars(scratch, [f"__env__ {repo.url}"], **bus.config)
    assert list(bus.paths(pillars)) == ["base"]
    repo.git("branch", "dev")
    assert pillars.trees("dev")
    assert bus.paths(pillars) == {"dev": ["data.sls", "top.sls"]}


def test_a_minions_own_pillar_remote_is_not_announced(scratch, bus):
    repo = Repository(scratch / "repo", pillar_files(a=1))
    pillars = Pillars(scratch, [], on_demand_ext_pillar=["git"], **bus.config)
    assert pillars.compile(ext={"git": [f"master {repo.url}"]})["a"] == 1
    assert bus.events() == []


def test_winrepo_is_announced_once_it_is_checked_out(scratch, bus, repo):
    winrepo = salt.utils.gitfs.WinRepo(bus.opts, [repo.url], cache_root=str(scratch / "w"))
    winrepo.fetch_remotes()
    assert bus.events() == []
    winrepo.checkout()
    (event,) = bus.events()
    assert (event["role"], event["refs"][0]["saltenv"]) == ("winrepo", None)
    assert event["refs"][0]["paths"] == ["a", "srv/b", "srv/c"]


def test_an_import_from_stock_is_no_change(scratch, bus, repo):
    Files(scratch, [repo.url], hotpath=False, gitfs_provider="pygit2")
    files = Files(scratch, [repo.url], update=False, **bus.config)
    assert files.read("a") == b"1"
    repo.commit({"a": "2"})
    assert bus.paths(files) == {"base": ["a"]}


@pytest.fixture
def key(scratch):
    return SshKey(scratch / "key")


def trusting(path, *keys):
    """Write a signers file, and return the option that names it."""
    path.write_bytes(b"".join(key.allowed() for key in keys))
    return {"hotpath_git_signers": str(path)}


def test_a_refused_commit_is_not_announced(scratch, bus, repo, key):
    unsigned = repo.git("rev-parse", "HEAD")
    signed = key.commit(repo, {"a": "2"})
    pins = [{"bad": [{"ref": unsigned}]}, {"good": [{"ref": signed}]}]
    key.commit(repo, {"a": "3"})
    opts = {**bus.config, **trusting(scratch / "signers", key)}
    files = Files(scratch, [remote(repo.url, saltenv=pins)], update=False, **opts)
    assert sorted(bus.after_update(files)) == ["base", "good"]
    repo.commit({"a": "4"})
    repo.git("branch", "new")
    files.update()
    assert bus.events() == []


def test_a_change_of_the_signers_is_announced(scratch, bus, repo, key, serve):
    other = SshKey(scratch / "other")
    first = key.commit(repo, {"a": "2"})
    files = serve(trusting(scratch / "signers", key))
    second = other.commit(repo, {"a": "3"})
    files.update()
    trusting(scratch / "signers", key, other)
    ref = bus.after_update(files)["base"]
    assert (ref["old"], ref["new"], ref["paths"]) == (first, second, ["a"])

    restarted = {**bus.config, **trusting(scratch / "new-signers", key)}
    ref = bus.after_update(Files(scratch, [repo.url], update=False, **restarted))["base"]
    assert (ref["old"], ref["new"]) == (second, None)


def test_an_emptied_winrepo_checkout_is_announced(scratch, bus, repo, key):
    commit = key.commit(repo, {"a": "2"})
    for keys, expected in (([key], commit), ([], None)):
        opts = {**bus.opts, **trusting(scratch / "signers", *keys)}
        winrepo = salt.utils.gitfs.WinRepo(opts, [repo.url], cache_root=str(scratch / "w"))
        winrepo.fetch_remotes()
        winrepo.checkout()
        assert [event["refs"][0]["new"] for event in bus.events()] == [expected]
