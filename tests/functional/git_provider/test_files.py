"""Which files and environments gitfs serves, compared with stock and with git."""

import functools
import gzip
import os
import random
from pathlib import Path

import pytest
import salt.fileserver.gitfs
import salt.loader
import salt.runners.winrepo
import salt.utils.gitfs
from salt.exceptions import FileserverConfigError

from tests.support.git import Repository
from tests.support.git_provider import Files, link, master_opts, plumb, remote
from tests.support.git_servers import GitDaemon

pytestmark = pytest.mark.oldest_and_newest


@pytest.fixture
def repo(scratch):
    return Repository(scratch / "repo", {"top.sls": "master", "salt/a/b.sls": "b"})


@pytest.fixture(scope="module")
def branching(tmp_path_factory):
    """A repository with branches, tags and a pull request. Each file's text names its ref."""
    repo = Repository(tmp_path_factory.mktemp("branching") / "repo")
    repo.first = repo.commit({"who": "first", "salt/who": "first/salt"})
    for ref in ("pull/1/head", "tags/v1", "tags/both", "heads/both", "heads/dev", "heads/qa/x"):
        commit = repo.commit({"who": ref, "salt/who": f"{ref}/salt", f"only/{ref}": ""})
        repo.git("update-ref", f"refs/{ref}", commit)
        repo.git("reset", "--quiet", "--hard", repo.first)
    repo.commit({"who": "master"})
    repo.git("tag", "--annotate", "--message=x", "old", repo.first)
    return repo


PER_SALTENV = [{"prod": [{"ref": "v1"}, {"root": "salt"}, {"mountpoint": "salt://m"}]}]
BRANCH_ONLY = ["+refs/heads/master:refs/remotes/origin/master"]
PULLS = [*BRANCH_ONLY, "+refs/pull/*/head:refs/remotes/origin/pr/*", "+refs/tags/*:refs/tags/*"]


@pytest.mark.parametrize(
    ("own", "shared"),
    [
        ({}, {}),
        ({"root": "salt/", "mountpoint": "salt://m/"}, {}),
        ({}, {"gitfs_root": "salt", "gitfs_base": "dev"}),
        ({"base": "v1", "ref_types": ["tag", "branch"]}, {}),
        ({}, {"gitfs_ref_types": ["branch"]}),
        ({"fallback": "dev"}, {}),
        ({"all_saltenvs": "dev"}, {}),
        ({"saltenv": PER_SALTENV}, {"gitfs_saltenv": [{"qa": [{"ref": "qa/x"}]}]}),
        ({"saltenv": [{"base": [{"ref": "dev"}]}]}, {}),
        ({"saltenv": PER_SALTENV, "disable_saltenv_mapping": True}, {}),
        ({"saltenv_whitelist": "base, d*, v\\d"}, {"gitfs_saltenv_blacklist": ["dev"]}),
        ({"refspecs": PULLS}, {}),
        ({"base": "origin/dev"}, {"gitfs_fallback": "v1"}),
    ],
)
def test_options_mean_what_they_do_in_stock(scratch, branching, own, shared):
    def observe(files):
        names = ["base", "master", "dev", "qa", "qa/x", "v1", "both", "prod", "pr/1", "none"]
        return files.envs(), {
            name: (
                files.files(name),
                files.folders(name),
                [files.read(path, name) for path in paths],
            )
            for name in [*names, branching.first, branching.first[:8]]
        }

    paths = ("who", "m/who", "salt/who")
    remotes = [remote(branching.url, **own)]
    stock = observe(Files(scratch / "stock", remotes, gitfs_provider="pygit2", **shared))
    assert any(files for files, _, _ in stock[1].values())
    assert observe(Files(scratch, remotes, **shared)) == stock
    assert (scratch / "cache/hotpath").exists()


NAMES = ["a", "b", "a b", "é", "-x", "a.b", "*", "q?", "[x]", "a\\b", "100%", '"', ".hid", "n\nl"]
REFS = ["heads/dev", "heads/f/x", "heads/f", "heads/é", "heads/cafe", "tags/v1", "tags/dev"]


def quoted(path):
    return b'"' + b"".join(b"\\%03o" % byte for byte in path.encode()) + b'"'


def refs_of(repo):
    lines = repo.git("for-each-ref", "--format=%(refname)").split("\n")
    return [line.removeprefix("refs/") for line in lines]


def change_at_random(repo, rng):
    refs, ref = refs_of(repo), rng.choice([*REFS, "heads/master"])
    start = f"refs/{rng.choice(refs)}^0"
    for other in refs:
        if other.startswith(f"{ref}/") or ref.startswith(f"{other}/"):
            start = repo.git("rev-parse", start)
            repo.git("update-ref", "-d", f"refs/{other}")
    chance = rng.random()
    if chance < 0.15 and ref != "heads/master":
        repo.git("update-ref", "-d", f"refs/{ref}")
    elif chance < 0.4 and ref.startswith("tags/"):
        repo.git("tag", "--force", "--annotate", "--message=x", ref[5:], start)
    else:
        script = b"commit refs/%s\ncommitter T <t@example.org> 1 +0000\ndata 0\n" % ref.encode()
        script += b"from %s\n" % repo.git("rev-parse", start).encode()
        for _ in range(rng.randint(1, 4)):
            path = quoted("/".join(rng.choices(NAMES[: rng.choice([2, 99])], k=rng.randint(1, 3))))
            mode = rng.choice([b"100644", b"100644", b"100755", b"120000", None])
            data = rng.choice([b"", "é".encode() * 40, rng.randbytes(90)])
            data = b"nowhere" if mode == b"120000" else data
            change = b"M %s inline %s\ndata %d\n%s\n"
            script += change % (mode, path, len(data), data) if mode else b"D %s\n" % path
        plumb(repo, "fast-import", "--quiet", "--force", stdin=script)


@pytest.mark.parametrize(
    ("git_transport", "transport", "depth"),
    [
        *(("builtin", *case) for case in [("path", 0), ("git", 0), ("path", 2), ("git", 1)]),
        *(("git", *case) for case in [("git", 0), ("path", 2)]),
    ],
    indirect=["git_transport"],
)
def test_what_is_served_is_what_git_has(scratch, repo, git_transport, transport, depth):
    rng = random.Random(transport)
    blob = functools.cache(lambda id_: plumb(repo, "cat-file", "blob", id_))
    with GitDaemon(scratch) as daemon:
        url = str(repo.path) if transport == "path" else f"{daemon.url}/repo"
        reader = Files(scratch, [remote(url, depth=depth)], file_buffer_size=33)
        writer = Files(scratch, [remote(url, depth=depth)])
        seen = set()
        for _ in range(25):
            for _ in range(rng.randint(1, 2)):
                change_at_random(repo, rng)
            writer.update()
            # A branch hides the tag of its name.
            refs = {ref.split("/", 1)[1]: ref for ref in reversed(refs_of(repo))}
            refs["base"] = refs.pop("master")
            assert reader.envs() == sorted(refs)
            for saltenv, ref in refs.items():
                lines = plumb(repo, "ls-tree", "-rtz", f"refs/{ref}").decode().split("\0")[:-1]
                tree = {line.split("\t", 1)[1]: line.split(None, 3)[:3] for line in lines}
                files = {path: entry for path, entry in tree.items() if entry[1] == "blob"}
                links = {path: "nowhere" for path, entry in files.items() if entry[0] == "120000"}
                assert reader.files(saltenv) == sorted(files)
                assert reader.folders(saltenv) == sorted(tree.keys() - files.keys())
                assert reader.links(saltenv) == links
                for path in files.keys() - links.keys():
                    assert reader.read(path, saltenv) == blob(files[path][2])
                    assert reader.mode(path, saltenv) == int(files[path][0], 8)
                for path in seen - (files.keys() - links.keys()):
                    assert not reader.server.find_file(f"|{path}", saltenv)["path"]
                seen.update(tree)


def test_the_first_remote_with_a_path_serves_it(scratch, repo):
    second = Repository(scratch / "second", {"more": "2", "salt/a/b.sls": "2"})
    link(second, {"top.sls": "more"})
    files = Files(scratch, [repo.url, second.url])
    assert files.files() == ["more", "salt/a/b.sls", "top.sls"]
    assert [files.read(path) for path in files.files()] == [b"2", b"b", b"master"]
    assert files.links() == {}


def test_links_are_followed_inside_the_repository_only(scratch, repo):
    (scratch / "outside").write_text("secret")
    inside = {"salt/folder": "a", "salt/up": "../top.sls", "salt/chain": "folder/../up"}
    outside = {"salt/abs": str(scratch / "outside"), "salt/out": "../../outside", "salt/o": "o"}
    link(repo, {**inside, **outside})
    files = Files(scratch, [repo.url])
    found = [files.read(f"salt/{name}") for name in ("folder/b.sls", "up", "chain")]
    assert found == [b"b", b"master", b"master"]
    assert [files.read(f"salt/{name}") for name in ("abs", "out", "o", "folder")] == [None] * 4
    assert files.links()["salt/folder"] == "a"


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    """A repository with links from ``states`` to a secret outside it, and to a file inside it."""
    files = {"states/a/b": "b", "states-not/secret": "secret", "pillar/secret": "secret"}
    repo = Repository(tmp_path_factory.mktemp("leaky") / "repo", files)
    links = {"up": "..", "folder": "../pillar", "file": "../pillar/secret", "chain": "file"}
    links |= {"via": "folder/secret", "sibling": "../states-not/secret", "a/up": "../up"}
    links |= {"dots": "in/../file", "in": "a", "round": "../states/a", "back": "../pillar/back"}
    link(repo, {f"states/{name}": target for name, target in links.items()})
    link(repo, {"pillar/back": "../states/a/b", "linked": "pillar"})
    return repo


@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({"root": "states"}, ""),
        ({"root": "states", "mountpoint": "m/n"}, "m/n/"),
        ({"saltenv": [{"base": [{"root": "states"}, {"mountpoint": "m"}]}]}, "m/"),
    ],
)
def test_a_link_leaves_the_root_only_where_stocks_does(scratch, leaky, options, prefix):
    def observe(files):
        return [files.read(prefix + path) for path in paths], files.files(), files.folders()

    paths = ["up/pillar/secret", "folder/secret", "a/up/pillar/secret", "up/states/a/b", "via"]
    paths += ["file", "chain", "sibling", "dots", "up/states/file"]
    remotes = [remote(leaky.url, **options)]
    stock = observe(Files(scratch / "stock", remotes, gitfs_provider="pygit2"))
    files = Files(scratch, remotes)
    assert observe(files) == stock
    assert stock[0][:5] == [None] * 5
    assert [files.read(prefix + path) for path in ("in/b", "round/b", "back")] == [b"b"] * 3


def test_a_link_cannot_be_the_root(scratch, leaky, caplog):
    for provider in ("pygit2", "hotpath"):
        remotes = [remote(leaky.url, root="linked")]
        files = Files(scratch / provider, remotes, gitfs_provider=provider)
        assert (files.files(), files.read("secret")) == ([], None)
    assert "since it is a link" in caplog.text


def test_a_request_reaches_nothing_that_is_not_served(scratch, branching):
    options = {"root": "salt", "fallback": "master", "saltenv_blacklist": "dev"}
    files = Files(scratch, [remote(branching.url, **options)])
    backend = files.server.servers["gitfs.find_file"]
    for path in ("../who", "x/../../who", "/who", "who\0", "\udcff"):
        assert backend(path, "base") == {"path": "", "rel": ""}
    assert (files.read("who", "dev"), files.files("dev")) == (None, [])
    for alias in ("origin/dev", "refs/remotes/origin/dev", "dev^0", "HEAD"):
        assert files.read("who", alias) == b"first/salt"
    assert files.read("who", "../../x") is None
    assert os.listdir(scratch / "cache") == ["hotpath"]


def test_a_file_is_served_gzipped_and_has_a_real_path(scratch, repo):
    files = Files(scratch, [repo.url], hash_type="sha3_256")
    reply = files.server.serve_file({"path": "top.sls", "saltenv": "base", "loc": 2, "gzip": 5})
    assert (gzip.decompress(reply["data"]), reply["gzip"], reply["dest"]) == (b"ster", 5, "top.sls")
    unpacked = Path(files.server.find_file("top.sls", "base")["path"])
    assert unpacked.read_text() == "master"
    unpacked.write_text("damage")
    assert files.read("top.sls") == b"master"


@pytest.mark.usefixtures("git_transport")
def test_refs_and_names_that_cannot_be_served_do_not_affect_the_others(scratch, repo, caplog):
    repo.commit({"bad\udcff": "x"})
    repo.git("branch", "bad\udcff")
    repo.git("tag", "of-a-file", "HEAD:top.sls")
    with GitDaemon(scratch) as daemon:
        for url in (repo.url, f"{daemon.url}/repo"):
            files = Files(scratch, [url])
            assert (files.envs(), files.files()) == (["base"], ["salt/a/b.sls", "top.sls"])
    assert "bad\\xff" in caplog.text


@pytest.mark.usefixtures("git_transport")
def test_head_follows_the_default_branch(scratch, repo):
    repo.git("checkout", "--quiet", "-b", "main")
    repo.commit({"top.sls": "main"})
    with GitDaemon(scratch) as daemon:
        for url in (repo.url, f"{daemon.url}/repo"):
            repo.git("checkout", "--quiet", "main")
            files = Files(scratch, [url], gitfs_base="HEAD")
            assert (files.envs(), files.read("top.sls")) == (["base", "master"], b"main")
            repo.git("checkout", "--quiet", "master")
            files.update()
            assert (files.envs(), files.read("top.sls")) == (["base", "main"], b"master")


@pytest.mark.usefixtures("git_transport")
def test_tags_follow_the_commits_that_the_refspecs_bring(scratch, branching):
    assert Files(scratch, [remote(branching.url, refspecs=BRANCH_ONLY)]).envs() == ["base", "old"]


def test_an_lfs_pointer_is_served_with_one_warning(scratch, repo, caplog):
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    repo.commit({"big.iso": pointer})
    files = Files(scratch, [repo.url])
    assert files.read("big.iso") == files.read("big.iso") == pointer
    assert caplog.text.count("Git LFS") == 1


def test_a_busy_reader_sees_each_update_as_soon_as_it_has_returned(scratch, repo):
    second = Repository(scratch / "second", {"who": "second"})
    files = Files(scratch, [repo.url, second.url])
    for content in ("first", None, "again"):
        repo.commit({"who": content})
        assert files.read("who")
        files.update()
        assert files.read("who").decode() == (content or "second")


def test_a_second_file_server_in_a_process_follows_its_own_options(scratch, repo):
    remotes = [repo.url]
    for number, provider in enumerate(["hotpath", "hotpath", "pygit2"]):
        files = Files(scratch / str(number), remotes, gitfs_provider=provider)
        assert files.read("top.sls") == b"master"
        assert files.cache.exists() == (provider == "hotpath")


def test_one_remote_can_be_updated_alone(scratch, repo):
    second = Repository(scratch / "second", {"more": "1"})
    files = Files(scratch, [repo.url, remote(second.url, name="second", update_interval=5)])
    assert files.server.update_intervals()["gitfs"] == {
        (repo.url, None): 60,
        (second.url, "second"): 5,
    }
    repo.commit({"top.sls": "2"})
    second.commit({"more": "2"})
    files.update(remotes="second")
    assert (files.read("top.sls"), files.read("more")) == (b"master", b"2")


def test_a_manual_lock_holds_until_it_is_cleared(scratch, repo):
    files = Files(scratch, [repo.url])
    ((locked,), ()) = files.server.lock()
    assert locked.startswith(f"Set update lock for gitfs remote '{repo.url}'")
    repo.commit({"top.sls": "new"})
    files.update()
    assert files.read("top.sls") == b"master"
    assert files.server.clear_lock(remote="*other*") == ([], [])
    assert files.server.clear_lock() == ([locked.replace("Set", "Removed")], [])
    files.update()
    assert files.read("top.sls") == b"new"


def test_the_cache_runner_clears_a_lock(scratch, repo):
    files = Files(scratch, [repo.url])
    ((locked,), ()) = files.server.lock()
    clear = salt.loader.runner(files.opts)["cache.clear_git_lock"]
    assert clear("gitfs") == {"cleared": [locked.replace("Set", "Removed")]}
    assert clear("gitfs") == clear("winrepo") == "No locks were removed"


def test_a_cleared_cache_serves_nothing_until_the_next_update(scratch, repo):
    files = Files(scratch, [repo.url])
    assert files.files()
    assert files.server.clear_cache()[1] == []
    assert files.files() == []
    files.update()
    assert files.read("top.sls") == b"master"


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        (remote("https://me:s3cret@127.0.0.1/a", rot="x"), "'rot' is no option"),
        ({"/a": None}, "drop the colon"),
        (remote("/a", ref_types="branch,twig"), "'twig' is not one of the ref_types"),
        (remote("/a", ssl_verify="perhaps"), "ssl_verify must be true or false"),
        (remote("http://127.0.0.1/a", user="me", password="s3cret"), "insecure_auth"),
        (remote("https://127.0.0.1/a", password="s3cret"), "must be set together"),
        (remote("git@127.0.0.1:a", privkey="/no/such/key"), "'/no/such/key' is not a file"),
        (7, "must be a string"),
    ],
)
def test_bad_config_is_refused_with_the_reason(scratch, caplog, entry, reason):
    with pytest.raises(FileserverConfigError, match=reason) as error:
        Files(scratch, [entry], update=False)
    assert "s3cret" not in caplog.text + str(error.value)


@pytest.mark.parametrize(
    ("opts", "missing", "provider"),
    [
        ({}, [], "hotpath"),
        ({"hotpath": False}, [], "pygit2"),
        ({"hotpath": False, "gitfs_provider": "Hotpath"}, [], "hotpath"),
        ({"gitfs_provider": "pygit2"}, [], "pygit2"),
        ({}, ["PYGIT2_VERSION"], "hotpath"),
        ({}, ["PYGIT2_VERSION", "GITPYTHON_VERSION", "git"], "hotpath"),
    ],
)
def test_which_provider_serves(scratch, monkeypatch, opts, missing, provider):
    for name in missing:
        if name == "git":
            monkeypatch.setenv("PATH", str(scratch))
        else:
            monkeypatch.setattr(salt.utils.gitfs, name, None)
    gitfs = salt.utils.gitfs.GitFS(master_opts(scratch, **opts), [], init_remotes=False)
    assert gitfs.provider == provider
