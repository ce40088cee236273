"""Signed commits on a real master: the alert, the status, the doctor, and stock taking over."""

import pytest

from tests.support.daemons import Master, Minion
from tests.support.edited_salt import EditedSalt
from tests.support.git import Repository, pillar_files
from tests.support.git_signing import SshKey
from tests.support.waiting import wait_for

pytestmark = pytest.mark.oldest_and_newest

#: Makes the package's own hooks fail to load, as a damaged file does.
DAMAGE = "import sys; sys.modules['saltext.hotpath._hooks._seams'] = None"


class Site:
    def __init__(self, folder, env=None):
        self.key, self.repo = SshKey(folder / "key"), Repository(folder / "repo")
        self.good = self.key.commit(self.repo, pillar_files(n=1))
        (folder / "signers").write_bytes(self.key.allowed())
        self.master = Master(
            folder / "master",
            env,
            hotpath=True,
            hotpath_git_signers=str(folder / "signers"),
            worker_threads=1,
            fileserver_backend=["gitfs"],
            gitfs_update_interval=1,
            gitfs_remotes=[self.repo.url],
            ext_pillar=[{"git": [f"master {self.repo.url}"]}],
        )
        self.minion = Minion(folder / "minion", self.master)

    def served(self):
        return self.minion.ask("cp.get_file_str", "salt://data.sls")

    def serious(self):
        findings = self.master.run("hotpath.doctor")["findings"]
        return {one["check"]: one["message"] for one in findings if one["severity"] == "serious"}


def test_an_unsigned_push_is_reported_until_a_signed_one_follows(scratch):
    site = Site(scratch)
    with site.master, site.minion, site.master.events() as events:
        wait_for(lambda: site.served() == "n: 1\n", "the first update", interval=0.5)
        bad = site.repo.commit(pillar_files(n=2))
        ((_, alert),) = wait_for(lambda: events.seen("salt/hotpath/git/signature/"), "the alert")
        refusal = {"ref": "refs/heads/master", "commit": bad, "reason": "is not signed"}
        assert alert["refused"] == [{**refusal, "served": site.good}]
        assert site.served() == "n: 1\n"
        assert bad in site.serious()["signature_refused"]
        assert f"since {bad} is not signed" in site.master.log()
        status = site.master.run("hotpath.status")["remotes"][0]
        assert (status["commit"], status["signatures"]["refused"]) == (site.good, alert["refused"])

        site.key.commit(site.repo, pillar_files(n=3))
        wait_for(lambda: events.seen("salt/hotpath/git/signature/recovered"), "the recovery")
        assert site.served() == "n: 3\n"
        assert len(events.seen("salt/hotpath/git/signature/refused")) == 1


@pytest.mark.parametrize("cause", ["unreviewed", "damaged"])
def test_nothing_is_served_once_stock_takes_over(scratch, cause):
    edited = EditedSalt(scratch / "salt")
    if cause == "unreviewed":
        edited.insert("salt.utils.gitfs", "GitFS.find_file")
    else:
        edited.at_start(DAMAGE)
    site = Site(scratch, edited.env)
    with site.master, site.minion:
        site.master.run("fileserver.update")
        assert not site.served()
        assert site.minion.ask("cp.list_master") == []
        pillar = site.minion.ask("pillar.items")
        assert list(pillar) == ["_errors"]
        assert "signers" in pillar["_errors"][0]
        assert "signers" in site.master.log()
        if cause == "unreviewed":
            assert "GitFS.find_file" in site.serious()["signers_unsupported"]
