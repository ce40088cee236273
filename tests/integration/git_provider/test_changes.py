"""The event of a change, its example reactor and linked folders, in real daemons."""

import os
from pathlib import Path

import pytest

from tests.support.daemons import Master, Minion, scratch_folder
from tests.support.git import Repository, pillar_files
from tests.support.git_provider import files_under, link
from tests.support.logs import our_crashes
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

REACTOR = Path(__file__).parents[3] / "examples" / "reactor" / "apply_changed.sls"
TAG = "salt/hotpath/git/updated"


class Site:
    """gitfs serves the saltenv ``base``, and roots serves the same files as ``disk``."""

    def __init__(self, folder):
        self.folder = folder
        app = {"app/v7/init.sls": "linked: test.nop", "app/v7/sub/a": "a"}
        self.states = Repository(folder / "states", app)
        link(self.states, {"app/current": "v7", "app/v7/also": "sub", "app/v7/alias": "sub/a"})
        self.pillar = Repository(folder / "pillar", pillar_files(version=1))
        self.master = Master(
            folder / "master",
            hotpath=["git_provider"],
            hotpath_git_list_linked_dirs=True,
            loop_interval=1,
            fileserver_backend=["roots", "gitfs"],
            file_roots={"disk": [str(self.states.path)]},
            gitfs_update_interval=1,
            gitfs_remotes=[self.states.url],
            git_pillar_update_interval=1,
            ext_pillar=[{"git": [f"master {self.pillar.url}"]}],
            reactor=[{TAG: [str(REACTOR)]}],
        )
        self.minion = Minion(folder / "web1", self.master)


@pytest.fixture(scope="module")
def site():
    with scratch_folder() as folder:
        site = Site(folder)
        with site.master, site.master.events() as site.events, site.minion:
            cache = site.master.root / "cache/hotpath"
            wait_for(lambda: len(list(cache.glob("*/*/*/manifest"))) == 2, "the first fetches")
            yield site
        assert our_crashes(site.master.log()) == []


def test_the_example_applies_only_the_state_that_changed(site):
    def applied():
        jobs = (data for tag, data in site.events.seen("salt/job/") if tag.endswith("/new"))
        return [(job["tgt"], job["arg"][0]["mods"]) for job in jobs if job["fun"] == "state.apply"]

    target = site.folder / "site.conf"
    state = f"{target}: {{file.managed: [source: 'salt://nginx/site.conf']}}"
    odd_name = "nginx/{{ 1 % 0 }}: '\n$(x) or *"
    commits = []
    for text in ("one", "two"):
        change = {"nginx/init.sls": state, "nginx/site.conf": text, odd_name: text}
        commits.append(site.states.commit({**change, "postgres.txt": text}))
        wait_for(lambda text=text: target.exists() and target.read_text() == text, "the state")
    assert applied() == [("web*", "nginx")] * 2
    refs = [ref for _, data in site.events.seen(TAG) for ref in data["refs"] if ref["old"]]
    assert [ref["new"] for ref in refs] == commits
    assert refs[1]["paths"] == ["nginx/site.conf", odd_name, "postgres.txt"]


def test_the_example_refreshes_pillar(site):
    site.pillar.commit(pillar_files(version=2))
    wait_for(lambda: site.minion.ask("pillar.raw").get("version") == 2, "pillar", interval=1)


def recurse(site, name, source, **options):
    """Return the files and the links that ``file.recurse`` makes of `source`."""
    folder = site.folder / name
    arguments = {"source": f"salt://{source}", "queue": True, **options}
    returned = site.minion.ask("state.single", "file.recurse", str(folder), **arguments)
    assert [state["result"] for state in returned.values()] == [True], returned
    return contents(folder)


def contents(folder):
    links = (path for path in folder.rglob("*") if path.is_symlink())
    return files_under(folder), {path.relative_to(folder): os.readlink(path) for path in links}


def test_recurse_through_a_link_is_as_with_roots(site):
    found = recurse(site, "from-git", "app/current")
    assert found == (files_under(site.states.path / "app/v7"), {})
    assert found == recurse(site, "from-disk", "app/current?saltenv=disk")


def test_recurse_can_keep_the_links(site):
    # Older Salts also write through a link to a file, and fail if its target comes later.
    recurse(site, "kept/sub", "app/v7/sub")
    # Salt takes the links from its last backend only, so roots cannot be asked here.
    kept = recurse(site, "kept", "app/v7", keep_symlinks=True)
    assert kept == contents(site.states.path / "app/v7")


def test_get_dir_and_states_through_a_link_are_as_with_roots(site):
    def fetch(saltenv):
        folder = site.folder / f"dir-{saltenv}"
        site.minion.ask("cp.get_dir", "salt://app/current", str(folder), saltenv=saltenv)
        states = site.minion.ask("cp.list_states", saltenv=saltenv)
        return files_under(folder), [name for name in states if name.startswith("app")]

    files, states = fetch("base")
    assert (files["current/also/a"], states) == ("a", ["app.current", "app.v7"])
    assert (files, states) == fetch("disk")
