"""Each part does its job once, in real daemons. ``make sweep`` runs this on many Salt releases."""

import os
from pathlib import Path

import salt.version

from ci.audit_salt import Record
from saltext.hotpath import _review
from tests.support.daemons import Master, Minion
from tests.support.git import Repository, pillar_files
from tests.support.monitoring import status
from tests.support.waiting import wait_for

#: Before 3006.3, Salt's git code is structured differently, and our git parts stand down.
HAS_GIT_PARTS = salt.version.__version_info__[:2] >= (3006, 3)
GIT_PARTS = ("git_locks", "git_provider")
#: Every part on, even on a release of Salt that has not been reviewed yet.
EVERYTHING = {"hotpath": True, "hotpath_run_unreviewed": True}


def git_config(repository, **providers):
    return {
        "fileserver_backend": ["gitfs"],
        "gitfs_remotes": [repository.url],
        "ext_pillar": [{"git": [f"master {repository.url}"]}],
        **{f"{role}_provider": provider for role, provider in providers.items()},
    }


def check_parts(shown):
    states = {part: fields["state"] for part, fields in shown["parts"].items()}
    stood_down = {part for part, state in states.items() if state != "on"}
    assert stood_down == (set() if HAS_GIT_PARTS else set(GIT_PARTS)), shown["parts"]
    if salt.version.__version__ in Record(Path(_review.RECORD)).releases:
        assert [fields for fields in shown["parts"].values() if "unreviewed" in fields] == []


def test_the_imported_salt_is_the_release_that_the_sweep_chose():
    assert salt.version.__version__ == os.environ.get("SMOKE_SALT", salt.version.__version__)


def test_a_master_and_a_minion(scratch):
    repository = Repository(scratch / "repo", {**pillar_files(colour="red"), "motd": "hello"})
    watched = scratch / "watched"
    watched.mkdir()
    # Our provider serves the files, and stock's GitPython serves the pillar under our locks.
    config = git_config(repository, gitfs="hotpath", git_pillar="gitpython")
    master = Master(scratch / "master", **EVERYTHING, **config)
    beacons = {"inotify": [{"files": {str(watched): {"mask": ["create"]}}}]}
    minion = Minion(scratch / "minion", master, beacons=beacons, **EVERYTHING)
    with master, minion, master.events() as events:
        wait_for(lambda: minion.ask("cp.get_file_str", "salt://motd") == "hello", "the file")
        # Ask only for the keys, because some releases mask pillar values.
        wait_for(lambda: minion.ask("pillar.ls") == ["colour"], "the pillar")

        wait_for(lambda: status(minion)["beacons"].get("inotify", {}).get("watches"), "the beacon")
        (watched / "new").touch()
        wait_for(lambda: events.seen(f"salt/beacon/{minion.id}/inotify/"), "the beacon's event")

        minion_status = minion.ask("hotpath.status")
        check_parts(minion_status)
        assert minion_status["client"]["replies"] > 0
        wait_for(lambda: status(master)["broker"].get("requests_total"), "the broker's report")
        wait_for(lambda: status(master)["events"].get("written_directly"), "a direct event")
        wait_for(lambda: status(master)["pillar"]["caches"]["templates"]["entries"], "a template")
        check_parts(status(master))
        if HAS_GIT_PARTS:

            def providers():
                remotes = status(master)["remotes"]
                return {
                    remote["role"]: remote["provider"] for remote in remotes if remote["commit"]
                }

            expected = {"gitfs": "hotpath", "git_pillar": "gitpython"}
            wait_for(lambda: providers() == expected, "both remotes to be fetched")
    for node in (master, minion):
        assert "saltext/hotpath" not in node.log(), "A traceback has our code in it"


def test_a_masterless_call_through_our_provider(scratch):
    files = {**pillar_files(colour="red"), "paint.sls": "{{ pillar.colour }}: test.nop"}
    config = git_config(Repository(scratch / "repo", files), gitfs="hotpath", git_pillar="hotpath")
    minion = Minion(scratch / "minion", **EVERYTHING, **config)
    (result,) = minion.call("state.apply", "paint").values()
    assert (result["name"], result["result"]) == ("red", True)
    assert (minion.root / "cache/hotpath/git-v1/git_pillar").is_dir() is HAS_GIT_PARTS
