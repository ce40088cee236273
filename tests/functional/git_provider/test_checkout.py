"""Pillar's and winrepo's checkouts have the same files on disk as stock's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import salt.loader

from tests.support.git import Repository
from tests.support.git_provider import Pillars, link, master_opts, plumb, remote

pytestmark = pytest.mark.oldest_and_newest

TEXTS = {
    "a.cmd": "one\ntwo\n",
    "mixed.cmd": "one\r\ntwo\n",
    "empty.cmd": "",
    "nul.cmd": "one\0\n",
    "a.auto": "one\n",
    "nul.auto": "one\0\n",
    "a.txt": "one\n",
    "a.id": "$Id$\n",
    "a.macro": "one\n",
    "a.user": "one\n",
    "plain": "one\n",
}
ATTRIBUTES = {
    ".gitattributes": "[attr]windows text eol=crlf\n*.cmd text eol=crlf\n*.macro windows\n"
    "*.auto text=auto eol=crlf\n*.txt text\n/lib/plain eol=crlf\n",
    "p/.gitattributes": "*.id ident\nsub/plain eol=crlf\n",
    "p/sub/.gitattributes": "*.cmd binary\n",
}


@pytest.fixture
def repo(scratch):
    files = {
        f"{folder}/{name}": text for folder in ("p", "p/sub", "lib") for name, text in TEXTS.items()
    }
    repo = Repository(scratch / "repo", files)
    (repo.path / "p/plain").chmod(0o755)
    links = {"file": "./a.cmd", "folder": "sub/", "out": "../lib/plain", "dangling": "none"}
    head = link(repo, {f"p/{name}": target for name, target in links.items()})
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{head},p/module")
    set_files(repo, ATTRIBUTES)
    return repo


def set_files(repo, files):
    """Commit with no ``git add``, which would convert the other files by the new attributes."""
    for name, text in files.items():
        blob = plumb(repo, "hash-object", "-w", "--stdin", stdin=text.encode()).decode().strip()
        repo.git("update-index", "--add", "--cacheinfo", f"100644,{blob},{name}")
    repo.git("commit", "--quiet", "--message=Change")


def on_disk(folder):
    """Return the mode, the link target and the content of each path under `folder`."""
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mode,
            path.is_symlink() and os.readlink(path),
            path.is_file() and path.read_bytes(),
        )
        for path in Path(folder).rglob("*")
        if ".git" not in path.parts
    }


def pillar_on_disk(folder, url, provider):
    pillar = Pillars(folder, [remote(url, root="p")], git_pillar_provider=provider).open()
    pillar.fetch_remotes()
    pillar.checkout()
    return on_disk(*pillar.pillar_dirs)


def update_winrepo(folder, url, provider):
    folders = {"winrepo_dir": str(folder / "old"), "winrepo_dir_ng": str(folder / "ng")}
    opts = master_opts(folder, winrepo_remotes_ng=[url], winrepo_provider=provider, **folders)
    return Path(salt.loader.runner(opts)["winrepo.update_git_repos"]()[url])


def winrepo_on_disk(folder, url, provider):
    return on_disk(update_winrepo(folder, url, provider) / "p")


@pytest.mark.parametrize("observe", [pillar_on_disk, winrepo_on_disk])
def test_attributes_modes_links_and_submodules_are_as_in_stock(scratch, repo, observe):
    ours = observe(scratch / "ours", repo.url, "hotpath")
    assert ours == observe(scratch / "stock", repo.url, "pygit2")
    assert (ours["a.cmd"][2], ours["sub/a.cmd"][2]) == (b"one\r\ntwo\r\n", b"one\ntwo\n")
    assert (ours["out"][1:], "module" in ours) == (("../lib/plain", b"one\r\n"), True)

    # No blob under the root changes, but the files must be converted differently.
    set_files(repo, {".gitattributes": "*.txt eol=crlf\n"})
    later = observe(scratch / "ours", repo.url, "hotpath")
    assert later == observe(scratch / "new stock", repo.url, "pygit2") != ours


def test_the_hosts_git_config_applies_as_in_stock(scratch, repo):
    (scratch / "home").mkdir()
    env = {**os.environ, "HOME": str(scratch / "home"), "XDG_CONFIG_HOME": str(scratch / "home")}
    command = [sys.executable, "-m", __name__, scratch, repo.url]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def compare_under_each_config(folder, url):
    """libgit2 finds the home folder once, so this runs in a process of its own."""
    home, seen = Path.home(), []
    (home / "attributes").write_text("*.user eol=crlf\n*.cmd -text\n")
    for number, line in enumerate(
        ["autocrlf = true", "eol = crlf", "attributesFile = ~/attributes"]
    ):
        (home / ".gitconfig").write_text(
            f"[core]\n{line}\nsafecrlf = true\nexcludesFile = ~/none\n"
        )
        stock = pillar_on_disk(folder / str(number), url, "pygit2")
        assert pillar_on_disk(folder, url, "hotpath") == stock, line
        assert winrepo_on_disk(folder, url, "hotpath") == stock, line
        assert stock not in seen, line
        seen.append(stock)


@pytest.mark.parametrize("provider", ["hotpath", "pygit2"])
def test_winrepo_keeps_the_operators_own_files(scratch, provider):
    repo = Repository(
        scratch / "repo", {"a/init.sls": "1", "b/init.sls": "1", ".gitignore": "*.msi"}
    )
    folder = update_winrepo(scratch, repo.url, provider)
    own = ["a/setup.exe", "b/setup.msi", "installers/x/setup.exe"]
    for name in own:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("own")
    repo.commit({"a/init.sls": "2", "b/init.sls": None})
    update_winrepo(scratch, repo.url, provider)
    found = {name: entry[2] for name, entry in on_disk(folder).items() if entry[2]}
    assert found == {"a/init.sls": b"2", ".gitignore": b"*.msi", **dict.fromkeys(own, b"own")}


def test_links_that_could_ever_lead_out_of_the_checkout_are_left_out(scratch):
    repo = Repository(scratch / "repo", {"a": "1"})
    link(repo, {"git": ".git/config", "later": "none/../../x", "up": "..", "chain": "up/x"})
    assert list(on_disk(update_winrepo(scratch, repo.url, "hotpath"))) == ["a"]


def test_a_tree_that_has_a_name_twice_is_not_written(scratch):
    def write(kind, content):
        arguments = ("hash-object", "-w", "--literally", "--stdin", "-t", kind)
        return bytes.fromhex(plumb(repo, *arguments, stdin=content).decode())

    repo = Repository(scratch / "repo", {})
    inner = write("tree", b"100644 escaped\0" + write("blob", b"x"))
    tree = write("tree", b"120000 a\0" + write("blob", b"..") + b"40000 a\0" + inner)
    repo.git("update-ref", "HEAD", repo.git("commit-tree", "-m", "x", tree.hex()))
    Pillars(scratch, [repo.url]).trees()
    assert all(path.parent.name == "a" for path in scratch.rglob("escaped"))


if __name__ == "__main__":
    compare_under_each_config(Path(sys.argv[1]), sys.argv[2])
