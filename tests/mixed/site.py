"""A deployment that exercises every part: states and pillar in git, and minions with beacons."""

import random

import pytest
import salt.client

from tests.support.daemons import Master, Minion
from tests.support.git import Repository, pillar_files
from tests.support.waiting import wait_for

#: Makes a minion copy a file of several chunks, and return text that is not ASCII.
STATE = """
{{ opts.root_dir }}/large: {file.managed: [source: salt://large]}
{{ opts.root_dir }}/watched/%(release)s: {file.managed: [contents_pillar: %(release)s]}
größe: test.nop
"""
SERVICE_MODULE = "def status(name, *args, **kwargs): return True\n"
SLS = "salt://site.sls"
#: An update interval, in seconds, that no test reaches.
NEVER = 86400


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.states = Repository(folder / "states")
        self.pillar = Repository(folder / "pillar")
        (folder / "modules").mkdir()
        (folder / "modules" / "service.py").write_text(SERVICE_MODULE)
        self.release = None
        self.publish("first")

    def publish(self, release):
        """Commit a new release of the states and pillar. A master fetches only when it starts."""
        self.release = release
        self.large = random.Random(release).randbytes(100_000)
        self.states.commit({"site.sls": STATE % {"release": release}, "large": self.large})
        self.pillar.commit(pillar_files(**{release: release}))

    def master(self, name, **config):
        return Master(
            self.folder / name,
            minimum_auth_version=2,  # For minions of 3006.6.
            fileserver_backend=["gitfs"],
            file_buffer_size=32_768,
            gitfs_remotes=[self.states.url],
            gitfs_update_interval=NEVER,
            ext_pillar=[{"git": [f"master {self.pillar.url}"]}],
            git_pillar_update_interval=NEVER,
            **config,
        )

    def minion(self, name, master, **config):
        watched = self.folder / name / "watched"
        watched.mkdir(parents=True)
        return Minion(
            watched.parent,
            master,
            module_dirs=[str(self.folder / "modules")],
            beacons={
                "inotify": [{"files": {str(watched): {"mask": ["close_write"]}}}],
                "service": [{"services": {"web": {}}}],
            },
            mine_enabled=False,
            acceptance_wait_time=1,
            **config,
        )

    def assert_deploys(self, master, minions):
        """Apply the current release from `master`, check the result, and return the job's id."""
        names = [minion.id for minion in minions]
        with master.events() as events, salt.client.LocalClient(mopts=master.opts) as client:

            def run(names, function, *arguments, timeout):
                return client.cmd(
                    names, function, arguments, tgt_type="list", timeout=timeout, full_return=True
                )

            # Wait for the sign-ins, the subscriptions and the masters' first fetch.
            self._await_release(minions, lambda ids: run(ids, "cp.get_file_str", SLS, timeout=15))
            self._await_release(minions, lambda ids: run(ids, "pillar.items", timeout=15))
            returns = run(names, "state.apply", "site", timeout=120)
            for minion in minions:
                self._assert_applied(minion, returns.get(minion.id))
                _assert_beacons_reach(events, minion)
        return returns[names[0]]["jid"]

    def _await_release(self, minions, ask):
        behind = {minion.id: minion for minion in minions}

        def all_have_seen_it():
            for name, returned in ask(list(behind)).items():
                if self.release in str(returned):
                    del behind[name]
            return not behind

        try:
            wait_for(all_have_seen_it, f"the release {self.release}", timeout=300, interval=1)
        except TimeoutError:
            pytest.fail(
                "\n".join(f"{name} is behind:\n{minion.log()}" for name, minion in behind.items())
            )

    def _assert_applied(self, minion, returned):
        assert returned, f"{minion.id} did not answer:\n{minion.log()}"
        assert returned["retcode"] == 0, returned
        assert "größe" in [state["name"] for state in returned["ret"].values()]
        assert (minion.root / "large").read_bytes() == self.large
        assert (minion.root / "watched" / self.release).read_text() == f"{self.release}\n"


def _assert_beacons_reach(events, minion):
    def both_came():
        # Write on every poll, because stock loses changes that are made around a refresh.
        (minion.root / "watched" / "probe").write_text("")
        tags = [f"salt/beacon/{minion.id}/{beacon}/" for beacon in ("inotify", "service")]
        return all(map(events.seen, tags))

    wait_for(both_came, f"the beacons of {minion.id}", interval=0.5)


def is_patched(node):
    """Return whether the running daemon has loaded the native module."""
    is_minion = isinstance(node, Minion)
    pid = node.loop_pid if is_minion else node.process.pid
    with open(f"/proc/{pid}/maps") as maps:
        return "hotpath/_native" in maps.read()
