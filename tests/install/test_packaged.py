"""Follows the manual on the oldest and the newest Salt, each installed like Salt's packages."""

import json
import shutil

import psutil
import pytest

from tests.install import manual
from tests.install.onedir import NEWEST, OLDEST, USER, give_to_user
from tests.install.wheels import PROJECT, neighbour, shipped
from tests.support.daemons import Minion
from tests.support.git import Repository, pillar_files
from tests.support.logs import our_crashes
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)
each_salt = pytest.mark.parametrize("salt", [OLDEST, NEWEST])


class Site:
    """A master that drops its privileges, with states and pillar in git, and a minion."""

    def __init__(self, folder, onedir):
        self.onedir = onedir
        states = Repository(folder / "states", {"motd": "from git"})
        pillar = Repository(folder / "pillar", pillar_files(colour="red"))
        give_to_user(states.path, pillar.path)
        self.watched = folder / "watched"
        self.watched.mkdir()
        self.master = onedir.master(
            folder / "master",
            worker_threads=1,
            fileserver_backend=["roots", "gitfs"],
            gitfs_remotes=[states.url],
            ext_pillar=[{"git": [f"master {pillar.url}"]}],
        )
        self.minion = onedir.adopt(Minion(folder / "web", self.master, mine_enabled=False))
        for node in (self.master, self.minion):
            (node.conf / f"{node.role}.d").mkdir()

    def follow(self, node, commands, **options):
        """Run the manual's `commands` against `node`, and return their output."""
        commands = manual.on(node, self.onedir, commands)
        return self.onedir.shell(commands, cwd=shipped().parent, **options)

    def start(self):
        self.master.start()
        self.start_minion()

    def start_minion(self):
        """Start the minion and ping it. The tests' own Salt may not understand this event bus."""
        self.minion.spawn()
        wait_for(lambda: self.ask("test.ping", timeout=5) is True, "the minion", timeout=180)

    def ask(self, *job, timeout=180):
        done = self.master.shell("salt", "--out=json", "--static", f"-t{timeout}", "web", *job)
        return json.loads(done.stdout).get("web") if done.stdout.startswith("{") else None

    def assert_serves_git(self):
        def serves():
            return self.ask("cp.get_file_str", "salt://motd") == "from git" and (
                self.ask("pillar.items").get("colour") == "red"
            )

        wait_for(serves, "states and pillar from git", timeout=60)

    def assert_the_beacon_fires(self, marker):
        """Change a watched file until the master's reactor makes the minion create `marker`."""
        marker.unlink(missing_ok=True)

        def has_fired():
            (self.watched / "changed.conf").write_text("")
            return marker.exists()

        wait_for(has_fired, "the beacon's event", timeout=60, interval=1)

    def stop(self):
        self.minion.stop()
        self.master.stop()


@pytest.fixture
def site(salt, onedir_of, scratch):
    scratch.chmod(0o755)
    site = Site(scratch, onedir_of(salt))
    yield site
    site.stop()


def checks(report, *severities):
    return [finding["check"] for finding in report["findings"] if finding["severity"] in severities]


def has_native_module(pid):
    return any("hotpath/_native" in mapping.path for mapping in psutil.Process(pid).memory_maps())


@each_salt
def test_the_readmes_three_lines_and_then_the_roll_back(site, scratch):
    master, minion = site.master, site.minion
    marker = scratch / "fired"
    (master.states / "fired.sls").write_text(
        f"a: {{local.file.touch: [tgt: web, arg: [{marker}]]}}"
    )
    reactor = [{"salt/beacon/web/*": [str(master.states / "fired.sls")]}]
    master.configure(gitfs_provider="hotpath", reactor=reactor)
    path = {str(site.watched / "*.conf"): {}}
    minion.configure(beacons={"etc": [{"beacon_module": "hotpath_inotify"}, {"files": path}]})

    install, config, doctor = manual.block("README.md", "salt-pip install").splitlines()
    site.follow(minion, install.replace("-*.whl", "-*_$(uname -m).whl"))
    for node in (master, minion):
        site.follow(node, config)
    site.start()
    site.assert_serves_git()
    site.assert_the_beacon_fires(marker)
    assert psutil.Process(master.process.pid).uids().real == USER.pw_uid
    master_report, minion_report = (
        json.loads(site.follow(node, doctor)) for node in (master, minion)
    )
    assert checks(master_report, "serious", "warning") == []
    assert checks(minion_report["local"], "serious", "warning") == []
    for status in (master.run("hotpath.status"), site.ask("hotpath.status")):
        assert {part["state"] for part in status["parts"].values()} == {"on"}

    # Roll back: ask the doctor, and fix what it finds.
    master_report = master.run("hotpath.doctor", "rollback=True")
    assert checks(master_report, "serious", "warning") == ["stock_refuses"]
    assert "gitfs_provider" in master_report["findings"][0]["message"]
    del master.config["gitfs_provider"]
    master.configure()
    assert master.run("hotpath.doctor", "rollback=True") == {"findings": [], "retcode": 0}
    messages = [
        finding["message"] for finding in site.ask("hotpath.doctor", "rollback=True")["findings"]
    ]
    for words, message in zip(("hotpath_inotify", "pyinotify", "mask", "wildcard"), messages):
        assert words in message
    path = {str(site.watched): {"mask": ["close_write"]}}
    minion.configure(beacons={"etc": [{"beacon_module": "inotify"}, {"files": path}]})
    (remaining,) = site.ask("hotpath.doctor", "rollback=True")["findings"]
    assert "needs pyinotify" in remaining["message"]

    # Remove the package by pillar, while the top file lists the state and a wheel is on offer.
    shutil.copytree(PROJECT / "examples" / "hotpath", master.states / "hotpath")
    (master.states / "hotpath" / "wheels").mkdir()
    shutil.copy(shipped(), master.states / "hotpath" / "wheels")
    (master.states / "top.sls").write_text("base: {'*': [hotpath]}")
    (master.pillar / "top.sls").write_text("base: {'*': [hotpath]}")
    (master.pillar / "hotpath.sls").write_text(
        manual.block("docs/setup.md", "installed: false")
        + f"  restart: touch {scratch}/restart\n  restart_delay: 0\n"
    )
    results = site.ask("state.apply")
    assert all(result["result"] for result in results.values()), results
    wait_for((scratch / "restart").exists, "the restart command")
    # Until their restart, the daemons run on without the package's files.
    assert not site.onedir.files_of("hotpath")
    site.assert_serves_git()

    site.follow(master, manual.block("docs/setup.md", "rm /etc/salt/master.d"))
    site.stop()
    site.start()
    site.assert_serves_git()
    site.assert_the_beacon_fires(marker)
    results = site.ask("state.apply")
    assert all(result["result"] and not result["changes"] for result in results.values()), results
    assert not site.onedir.files_of("hotpath")
    assert not has_native_module(master.process.pid)
    assert not has_native_module(minion.loop_pid)
    assert our_crashes(master.log() + minion.log()) == []


@each_salt
def test_an_install_that_only_root_can_read(site, scratch):
    master, minion = site.master, site.minion
    site.onedir.shell(f"salt-pip install --no-index {shipped()}", umask=0o027)
    with master:
        assert "hotpath" not in master.log().replace(str(scratch), "").replace("/hotpath-", "")

    # This minion drops its privileges too. Stock lacks pyinotify here, so only our beacon works.
    marker = minion.root / "fired"
    (master.states / "fired.sls").write_text(
        f"a: {{local.file.touch: [tgt: web, arg: [{marker}]]}}"
    )
    reactor = [{"salt/beacon/web/*": [str(master.states / "fired.sls")]}]
    master.configure(hotpath=True, gitfs_provider="hotpath", reactor=reactor)
    beacons = {"inotify": [{"files": {str(site.watched): {}}}]}
    minion.configure(hotpath=True, user=USER.pw_name, beacons=beacons)
    minion.register_with(master)
    give_to_user(minion.root, master.root)
    site.start()
    site.assert_serves_git()
    site.assert_the_beacon_fires(marker)
    assert master.run("hotpath.status")["broker"]["state"] == "running"

    fix = f"chmod -R a+rX {site.onedir.extras}"
    for report in (master.run("hotpath.doctor"), site.ask("hotpath.doctor")):
        assert checks(report, "serious", "warning") == ["install_faulty"]
        assert "permission denied" in report["findings"][0]["message"]
        assert fix in report["findings"][0]["fix"]
    assert "install_faulty" in checks(minion.call("hotpath.doctor"), "serious")
    for node in (master, minion):
        assert node.log().count(fix) == 1
        assert our_crashes(node.log()) == []

    site.stop()
    site.onedir.shell(fix)
    assert checks(master.run("hotpath.doctor"), "serious") == ["daemon_dead"]


@pytest.mark.parametrize("salt", [NEWEST])
def test_a_master_that_names_our_provider_starts_with_a_truncated_file(site):
    master = site.master
    site.onedir.shell(f"salt-pip install --no-index {shipped()}")
    damaged = site.onedir.extras / "saltext" / "hotpath" / "_broker" / "worker.py"
    damaged.write_text(damaged.read_text().partition("\nclass ")[0])
    master.configure(hotpath=True, gitfs_provider="hotpath", git_pillar_provider="hotpath")
    master.start()
    wait_for(lambda: master.run("fileserver.file_list") == ["motd"], "files from git")
    status = master.run("hotpath.status")
    assert status["daemon"]["state"] == "running"
    assert status["parts"]["request_broker"]["state"] == "stood down"
    assert f"{damaged} is truncated" in master.run("hotpath.doctor")["findings"][0]["message"]
    assert f"{damaged} is truncated" in master.log()


def test_the_manual_install_beside_another_extension(onedir_of, scratch):
    onedir = onedir_of(OLDEST)
    minion = onedir.adopt(Minion(scratch / "minion", hotpath=True))
    onedir.shell(f"salt-pip install --no-index {neighbour(scratch)}")
    onedir.shell(f"salt-pip install --no-index {shipped()}")
    assert onedir.files_of("hotpath") == [f"{shipped().name.partition('-cp')[0]}.dist-info"]

    steps = manual.on(minion, onedir, manual.block("docs/setup.md", "staging="))
    onedir.shell(steps, cwd=shipped().parent, umask=0o027)
    assert minion.call("hotpath.status")["parts"]["beacons"]["state"] == "on"
    assert minion.call("neighbour.greet") == "hello"
