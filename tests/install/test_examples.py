"""The states in ``examples/``, on a real minion installed as Salt's packages are."""

import platform
import shutil
import zipfile

import pytest

from tests.install.onedir import NEWEST, OLDEST
from tests.install.wheels import PROJECT, neighbour, shipped
from tests.support.daemons import Master, Minion, scratch_folder
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

INSTALL = {"hotpath-package", "hotpath-config", "hotpath-restart"}
REINSTALL = {"hotpath-package", "hotpath-restart"}
REMOVE = {"hotpath-package-removed", "hotpath-config-removed", "hotpath-restart-without"}


@pytest.fixture(scope="module")
def master():
    with scratch_folder() as folder, Master(folder, minimum_auth_version=2) as master:
        shutil.copytree(PROJECT / "examples" / "hotpath", master.states / "hotpath")
        # A state that keeps the job running after the state that requests the restart.
        (master.states / "slow.sls").write_text("sleep 3: {cmd.run: [order: last]}")
        yield master


@pytest.fixture
def wheels(master):
    """The file server's folder of wheels, with one wheel for another architecture in it."""
    folder = master.states / "hotpath" / "wheels"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    (folder / shipped().name.replace(platform.machine(), "s390x")).write_text("not for us")
    return folder


class Host:
    """A machine with a minion. This class takes the place of its service manager."""

    def __init__(self, root, master):
        # Hide the real systemctl from Salt's grains and from the states' default restart command.
        self.path = root / "path"
        self.path.mkdir()
        (self.path / "systemctl").symlink_to(shutil.which("false"))
        self.minion = Minion(root / "web", master, mine_enabled=False)
        self.config_file = self.minion.conf / "minion.d" / "hotpath.conf"
        self.rollout = {}

    def boot(self, onedir):
        """Restart the minion on the Salt of `onedir`, with another extension installed there."""
        self.minion.stop()
        onedir.shell(f"salt-pip install --no-index {neighbour(self.path)}")
        onedir.adopt(self.minion)
        self.minion.env["PATH"] = f"{self.path}:{self.minion.env['PATH']}"
        self.minion.start()

    def apply(self, states, **options):
        """Apply `states`, and return the ids of ours that changed something or would do so."""
        # The harshest restart: the minion and its jobs get no time to finish anything.
        pillar = {"restart": f"kill -KILL -{self.minion.process.pid}", **self.rollout}
        results = self.minion.ask(
            "state.apply", states, pillar={"hotpath_rollout": pillar}, timeout=180, **options
        )
        assert isinstance(results, dict), results
        assert False not in [result["result"] for result in results.values()], results
        changed = [
            result["__id__"]
            for result in results.values()
            if result["changes"] or not result["result"]
        ]
        return {name for name in changed if name.startswith("hotpath")}

    def finish_restart(self):
        wait_for(lambda: self.minion.process.poll() is not None, "the restart command")
        self.minion.stop()
        self.minion.start()

    def runs_hotpath(self):
        (daemon,) = [
            process for process in self.minion.processes() if process.pid == self.minion.loop_pid
        ]
        return any("hotpath/_native" in mapping.path for mapping in daemon.memory_maps())


@pytest.fixture
def host(master, scratch):
    host = Host(scratch, master)
    yield host
    host.minion.stop()


def test_from_the_first_install_to_the_removal(host, wheels, onedir_of):
    onedir, minion = onedir_of(OLDEST), host.minion
    wheel = shutil.copy(shipped(), wheels)
    host.boot(onedir)

    assert host.apply("hotpath", test=True) == INSTALL
    assert not onedir.files_of("hotpath")
    assert not host.config_file.exists()

    assert host.apply("hotpath") == INSTALL
    host.finish_restart()
    assert host.runs_hotpath()
    assert minion.ask("neighbour.greet") == "hello"
    assert host.apply("hotpath") == set()

    # A package that has the right hash and does not import is installed again.
    (onedir.extras / "saltext" / "hotpath" / "_codec.py").write_text("")
    assert host.apply("hotpath") == REINSTALL
    host.finish_restart()
    assert host.runs_hotpath()
    assert minion.ask("neighbour.greet") == "hello"

    # A newer Salt has another Python. Its jobs wait until the master has their return, so from here
    # on no delay is needed: waiting for the job to end must be enough to keep the return.
    onedir = onedir_of(NEWEST)
    host.boot(onedir)
    host.rollout["restart_delay"] = 0
    assert not host.runs_hotpath()
    assert host.apply("hotpath,slow") == REINSTALL
    host.finish_restart()
    assert host.runs_hotpath()

    # A rebuilt wheel of the same version, and a changed config.
    with zipfile.ZipFile(wheel, "a") as rebuilt:
        rebuilt.writestr("saltext/hotpath/rebuilt.txt", "")
    host.rollout["config"] = {"hotpath": ["request_client"]}
    assert host.apply("hotpath", test=True) == INSTALL
    assert host.apply("hotpath") == INSTALL
    host.finish_restart()
    assert "rebuilt.txt" in onedir.files_of("hotpath")
    parts = minion.ask("hotpath.status")["parts"]
    assert [part for part in parts if parts[part]["state"] == "on"] == ["request_client"]

    assert host.apply("hotpath.remove") == REMOVE
    host.finish_restart()
    assert not host.runs_hotpath()
    assert not onedir.files_of("hotpath")
    assert not host.config_file.exists()
    assert minion.ask("neighbour.greet") == "hello"
    assert host.apply("hotpath.remove") == set()

    # A wheel with an empty native module, which pip installs without complaint.
    with zipfile.ZipFile(shipped()) as whole, zipfile.ZipFile(wheel, "w") as broken:
        for name in whole.namelist():
            broken.writestr(name, b"" if name.endswith(".so") else whole.read(name))
    results = minion.ask("state.apply", "hotpath", pillar={"hotpath_rollout": {"restart": "true"}})
    package = min(results.values(), key=lambda result: result["__run_num__"])
    assert package["result"] is False
    assert "_native.abi3.so is truncated" in package["changes"]["stderr"]
    assert not host.config_file.exists()


def test_the_wheel_must_be_the_only_one_that_fits(master, wheels, scratch):
    """This runs masterless in a plain venv with ``test=True``, so it installs nothing."""
    roots = {"base": [str(master.states)]}
    minion = Minion(scratch / "minion", file_roots=roots, fileserver_list_cache_time=0)

    def first_result(**rollout):
        pillar = {"hotpath_rollout": {"restart": "false", **rollout}}
        results = minion.call("state.apply", "hotpath", "test=True", f"pillar={pillar}")
        return min(results.values(), key=lambda result: result["__run_num__"])

    refusal = first_result()
    assert refusal["result"] is False
    assert f"_{platform.machine()}.whl must match one file, and matches none" in refusal["name"]

    for version in ("1.0", "1.0.1"):
        name = f"saltext_hotpath-{version}-cp39-abi3-manylinux2014_{platform.machine()}.whl"
        (wheels / name).write_text(version)
    assert "hotpath_rollout:version" in first_result()["name"]
    command = first_result(version="1.0")["name"]
    assert "python -m pip install" in command
    assert "saltext_hotpath-1.0-cp39" in command


def test_a_config_with_which_the_minion_could_not_start_is_refused(master, wheels, scratch):
    (wheels / shipped().name).write_text("never installed")
    roots = {"base": [str(master.states)]}
    minion = Minion(scratch / "minion", file_roots=roots, fileserver_list_cache_time=0)
    pillar = {"hotpath_rollout": {"restart": "false", "config": ["beacons"]}}
    (refusal,) = minion.call("state.apply", "hotpath", "test=True", f"pillar={pillar}").values()
    assert refusal["result"] is False
    assert "hotpath_rollout:config must be a mapping" in refusal["name"]
