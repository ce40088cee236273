"""What git_pillar and winrepo check out."""

import os
import shutil
from pathlib import Path

import pytest
import salt.loader
import salt.utils.gitfs

from tests.support.git import Repository, pillar_files
from tests.support.git_locks import FORK
from tests.support.git_provider import Pillars, files_under, link, master_opts, plumb, remote


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"who": "master"})


def branch(repo, name):
    repo.git("checkout", "--quiet", "-B", name)
    return repo.commit({"who": name})


def test_includes_roots_and_mountpoints_compile_as_in_stock(scratch):
    top = "base: {'*': [data, shared, deep.er.mounted]}"
    main = Repository(scratch / "main", {"p/top.sls": top, "p/data.sls": "data: 1"})
    shared = Repository(scratch / "shared", {"shared.sls": "shared: 2"}, branch="dev")
    mounted = Repository(scratch / "mounted", {"x/mounted.sls": "mounted: 3"})
    remotes = [
        remote(f"master {main.url}", root="p"),
        remote(f"dev {shared.url}", env="base"),
        remote(mounted.url, root="x", mountpoint="deep/er"),
    ]
    stock = Pillars(scratch / "stock", remotes, git_pillar_provider="pygit2").compile()
    assert Pillars(scratch, remotes).compile() == stock == {"data": 1, "shared": 2, "mounted": 3}


def test_each_kind_of_branch_has_its_environment(scratch, repo):
    first = repo.git("rev-parse", "HEAD")
    repo.git("tag", "--annotate", "--message=x", "v1", branch(repo, "old"))
    branch(repo, "dev")
    remotes = [f"{ref} {repo.url}" for ref in ("master", "dev", "v1", "HEAD", first, "none")]
    found = [(env, files["who"]) for env, files in Pillars(scratch, remotes).trees()]
    assert found == [
        ("base", "master"),
        ("dev", "dev"),
        ("v1", "old"),
        ("base", "dev"),
        (first, "master"),
    ]


def test_env_branches_are_added_updated_and_removed(scratch, repo):
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    assert pillars.trees() == [("base", {"who": "master"})]
    branch(repo, "f/x")
    assert pillars.trees("f/x") == [("f/x", {"who": "f/x"})]
    repo.commit({"who": "newer"})
    assert pillars.update()
    assert pillars.trees("f/x") == [("f/x", {"who": "newer"})]
    repo.git("update-ref", "-d", "refs/heads/f/x")
    pillars.update()
    assert pillars.trees("f/x") == pillars.trees("../../x") == []


def test_a_minion_cannot_guess_its_way_to_old_commits(scratch, repo):
    old = repo.git("rev-parse", "HEAD")
    repo.commit({"who": "newer"})
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    assert (pillars.trees(old), pillars.trees(old[:4])) == ([(old, {"who": "master"})], [])


def test_fallback_and_all_saltenvs(scratch, repo):
    branch(repo, "dev")
    remotes = [
        remote(f"__env__ {repo.url}", name="a", fallback="master"),
        remote(f"__env__ {repo.url}", name="b", all_saltenvs="dev"),
    ]
    pillars = Pillars(scratch, remotes)
    assert pillars.trees("qa") == [("qa", {"who": "master"}), ("qa", {"who": "dev"})]
    branch(repo, "new")
    assert pillars.trees("new") == [("new", {"who": "new"}), ("new", {"who": "dev"})]


def test_a_remote_that_was_never_reached_is_an_error(scratch):
    good = Repository(scratch / "good", pillar_files(good=1))
    pillars = Pillars(scratch, [f"master {good.url}", f"master file://{scratch}/late"])
    pillar = pillars.compile()
    (error,) = pillar.pop("_errors")
    assert f"{scratch}/late" in error
    assert pillar == {"good": 1}

    late = Repository(scratch / "late", pillar_files(late=2))
    assert len(pillars.trees()) == 2
    shutil.rmtree(late.path)
    assert not pillars.update()
    assert pillars.compile() == {"good": 1, "late": 2}


def test_a_branch_that_cannot_be_fetched_is_an_error_too(scratch, repo):
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    pillars.update()
    assert pillars.compile("dev") == {}
    branch(repo, "dev")
    pillars.open().lock()
    (error,) = pillars.compile("dev")["_errors"]
    assert "no fetch has brought 'dev' yet" in error


def test_a_snapshot_is_removed_only_after_its_last_reader(scratch, repo):
    pillars = Pillars(scratch, [f"master {repo.url}"])
    reader = pillars.open()
    reader.checkout()
    (folder,) = reader.pillar_dirs
    repo.commit({"who": "newer"})
    pillars.update()
    assert pillars.trees() == [("base", {"who": "newer"})]
    assert files_under(folder) == {"who": "master"}
    del reader
    pillars.update()
    assert not os.path.exists(folder)


def test_one_compile_reads_one_commit_across_ext_pillars(scratch):
    repo = Repository(scratch / "repo")

    def commit(number):
        trees = {name: pillar_files(**{name: number}) for name in "ab"}
        return repo.commit(
            {f"{root}/{name}": text for root in trees for name, text in trees[root].items()}
        )

    commit(1)
    blocks = [{"git": [remote(f"master {repo.url}", root=name)]} for name in "ab"]
    pillars = Pillars(scratch, blocks[0]["git"])
    pillars.update()
    commit(2)
    extension = scratch / "extmods/pillar/updater.py"
    extension.parent.mkdir(parents=True)
    extension.write_text(
        "import salt.utils.gitfs\n"
        "def ext_pillar(minion_id, pillar, *remotes):\n"
        "    return {'changed': salt.utils.gitfs.GitPillar(__opts__, remotes).fetch_remotes()}\n"
    )
    pillars.opts["ext_pillar"] = [blocks[0], {"updater": blocks[0]["git"]}, blocks[1]]
    assert pillars.compile() == {"a": 1, "changed": True, "b": 1}


def test_readers_that_start_together_and_race_a_writer_see_whole_commits(scratch, repo):
    def commit(number):
        repo.commit({f"{folder}/n": str(number) for folder in range(10)} | {"who": str(number)})

    def read():
        start.wait(60)
        for _ in range(100_000):
            ((_, files),) = pillars.trees("dev")
            assert len(files) == 11
            (number,) = set(files.values())
            if number == "20":
                return
        pytest.fail("the last commit never came")

    branch(repo, "dev")
    commit(0)
    pillars = Pillars(scratch, [f"__env__ {repo.url}"])
    start = FORK.Barrier(4)
    readers = [FORK.Process(target=read, daemon=True) for _ in range(3)]
    for reader in readers:
        reader.start()
    start.wait(60)
    for number in range(1, 21):
        commit(number)
        pillars.update()
    for reader in readers:
        reader.join(120)
    assert [reader.exitcode for reader in readers] == [0, 0, 0]


def test_a_damaged_snapshot_is_rebuilt(scratch, repo):
    pillars = Pillars(scratch, [f"master {repo.url}"])
    pillars.trees()
    (file,) = pillars.cache.rglob("who")
    file.write_text("")
    assert pillars.trees() == [("base", {"who": "master"})]


def test_links_lead_nowhere_outside_the_commit(scratch, repo):
    (scratch / "outside").write_text("secret")
    repo.commit({"p/a/b": "b", "lib/c": "c"})
    link(repo, {"p/in": "a", "p/a/up": "../../who", "p/lib": "../lib", "lib/back": "../p/a/b"})
    link(repo, {"p/abs": str(scratch / "outside"), "p/out": "../../outside"})
    ((_, files),) = Pillars(scratch, [remote(repo.url, root="p", mountpoint="m")]).trees()
    inside = {"a/b": "b", "a/up": "master", "in/b": "b", "in/up": "master"}
    assert files == {
        f"m/{path}": text for path, text in {**inside, "lib/c": "c", "lib/back": "b"}.items()
    }


def test_tree_entries_that_git_would_not_check_out_are_left_out(scratch, repo):
    def write(kind, content):
        arguments = ("hash-object", "-w", "--literally", "--stdin", "-t", kind)
        return bytes.fromhex(plumb(repo, *arguments, stdin=content).decode())

    blob = write("blob", b"x")
    inner = write("tree", b"100644 escaped\0" + blob)
    entries = [b"40000 ..\0" + inner, b"40000 .git\0" + inner, b"100644 ok\0" + blob]
    tree = write("tree", b"100644 ../escaped\0" + blob + b"".join(entries))
    repo.git("update-ref", "HEAD", repo.git("commit-tree", "-m", "x", tree.hex()))
    assert Pillars(scratch, [repo.url]).trees() == [("base", {"ok": "x"})]
    assert not list(scratch.rglob("escaped"))


def test_the_runner_reports_each_remote(scratch, repo):
    remotes = [f"master {repo.url}", f"master file://{scratch}/none"]
    update = salt.loader.runner(Pillars(scratch, remotes).opts)["git_pillar.update"]
    assert update() == dict(zip(remotes, [True, False]))
    assert update(repo=repo.url) == {remotes[0]: None}


def update_winrepo(scratch, repo, clean=False, **opts):
    folders = {"winrepo_dir": str(scratch / "old"), "winrepo_dir_ng": str(scratch / "ng")}
    opts = master_opts(scratch, winrepo_remotes_ng=[repo.url], **folders, **opts)
    return salt.loader.runner(opts)["winrepo.update_git_repos"](clean=clean)


def test_winrepo_needs_no_other_provider(scratch, repo, monkeypatch):
    for name in ("PYGIT2_VERSION", "GITPYTHON_VERSION"):
        monkeypatch.setattr(salt.utils.gitfs, name, None)
    monkeypatch.setenv("PATH", str(scratch))
    (scratch / "ng/dropped").mkdir(parents=True)
    assert update_winrepo(scratch, repo, clean=True) == {repo.url: f"{scratch}/ng/repo/_"}
    assert files_under(scratch / "ng") == {"repo/_/who": "master"}


def test_winrepo_can_be_switched_back_and_forth(scratch, repo):
    for number, provider in enumerate(["pygit2", "hotpath", "hotpath", "pygit2", "hotpath"]):
        old = {path.name: None for path in repo.path.glob("*.sls")}
        repo.commit({**old, f"{number}.sls": "", "who": str(number)})
        (folder,) = update_winrepo(scratch, repo, winrepo_provider=provider).values()
        assert files_under(Path(folder)) == {f"{number}.sls": "", "who": str(number)}
