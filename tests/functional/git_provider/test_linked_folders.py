"""``hotpath_git_list_linked_dirs``: gitfs lists what lies behind links to folders."""

import pytest
import salt.fileserver

from tests.support.git import Repository
from tests.support.git_provider import Files, link, master_opts, remote

pytestmark = pytest.mark.oldest_and_newest

ON = {"hotpath_git_list_linked_dirs": True}


def test_the_lists_are_those_of_roots(scratch):
    names = ("app/v7/a", "app/v7/sub/b", "app/v7.txt", "app/v70/c", "lib/d")
    repo = Repository(scratch / "repo", {f"srv/{name}": name for name in names})
    links = {"current": "v7", "latest": "current/", "v7/lib": "../../lib", "v7/alias": "sub/b"}
    link(repo, {f"srv/app/{name}": target for name, target in links.items()})
    files = Files(scratch, [remote(repo.url, root="srv")], **ON)
    opts = master_opts(scratch, file_roots={"base": [str(repo.path / "srv")]})
    roots = salt.fileserver.Fileserver(opts)
    assert files.files() == roots.file_list({"saltenv": "base"})
    assert files.folders() == roots.dir_list({"saltenv": "base"})
    assert files.links() == roots.symlink_list({"saltenv": "base"})
    assert files.read("app/latest/lib/d") == b"lib/d"
    off = Files(scratch, [remote(repo.url, root="srv")])
    assert [name for name in off.files() if "current" in name] == ["app/current"]


def test_only_what_is_served_is_listed_and_loops_end(scratch):
    repo = Repository(scratch / "repo", {"srv/a/x": "", "srv/b/y": "", "private/key": ""})
    links = {
        "a/to-b": "../b",
        "b/to-a": "../a",
        "b/top": "..",
        "b/dangling": "none",
        "b/itself": "itself",
        "b/out": "../../private",
        "b/key": "../../private/key",
        "b/host": "/etc",
    }
    link(repo, {f"srv/{name}": target for name, target in links.items()})
    files = Files(scratch, [remote(repo.url, root="srv", mountpoint="m/n")], **ON)
    behind = [name for name in files.files() if name.count("/") > 3]
    assert behind == ["m/n/a/to-b/y", "m/n/b/to-a/x"]
    assert [files.read(name) for name in behind] == [b"", b""]
    assert {"m/n/a/to-b/to-a", "m/n/b/top"} <= set(files.folders())
    assert "m/n/b/out" not in files.folders()


def test_a_path_with_too_many_links_is_not_listed(scratch):
    repo = Repository(scratch / "repo", {"d101/x": ""})
    link(repo, {f"d{number}/n": f"../d{number + 1}" for number in range(101)})
    files = Files(scratch, [repo.url], **ON)
    longest = max(files.files(), key=len)
    assert longest.count("/n") == 100
    assert files.read(longest) == b""


def test_links_that_multiply_beyond_the_limit_are_not_followed(scratch, caplog):
    repo = Repository(scratch / "repo", {f"d40/{number}": "" for number in range(100)})
    link(repo, {f"d{n}/{name}": f"../d{n + 1}" for n in range(40) for name in "ab"})
    assert Files(scratch, [repo.url], **ON).files() == Files(scratch, [repo.url]).files()
    assert "behind links to folders are not listed" in caplog.text


def test_the_first_remotes_link_counts_and_may_lead_into_a_submodule(scratch):
    module = Repository(scratch / "module", {"deep/x": "module"})
    first = Repository(scratch / "first", {})
    first.git("-c", "protocol.file.allow=always", "submodule", "add", module.url, "sub")
    link(first, {"current": "sub/deep"})
    second = Repository(scratch / "second", {"v1/x": "second", "v1/y": "second"})
    link(second, {"current": "v1"})
    files = Files(scratch, [first.url, second.url], hotpath_git_submodules=True, **ON)
    assert files.links() == {"current": "sub/deep"}
    found = {name: files.read(name) for name in files.files() if name.startswith("current")}
    assert found == {"current/x": b"module", "current/y": b"second"}
