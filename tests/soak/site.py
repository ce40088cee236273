"""What is soaked: a master, its minions and its git remotes, all on loopback."""

import os
import threading
import time
from pathlib import Path

import psutil
import salt.payload
import zmq

from tests.soak.disk import SmallDisk
from tests.soak.journal import Journal, birth
from tests.support.daemons import Master, Minion, is_alive
from tests.support.git import Repository
from tests.support.git_servers import HOST, GitDaemon, HttpServer, Relay
from tests.support.waiting import wait_for

GITFS = ("states", "formula")
PILLARS = ("secrets", "settings")
#: How many files of a pillar repository each give its version.
PILLAR_PARTS = 4
#: The backlog of the one minion that is meant to overflow.
SMALL_BACKLOG = 200
#: Small, so that a few slow peers pass it.
BROKER_MEMORY_MB = 16
#: A file of one whole chunk, for slow peers to download.
LARGE_FILE = "large"
#: How many processes the master has in each role that faults aim at.
STAFF = {"worker": 3, "broker": 1, "gitfs updater": 1, "pillar updater": 1}
#: How long anything may take to mend itself. Salt tries a request three times, for a minute each.
PATIENCE = 300

_HERE = Path(__file__).parent
#: Our names for the master's children, by what they run.
_ROLES = {
    "MWorker": "worker",
    "RequestServer.zmq_device": "broker",
    "RequestServer.zmq_device_pooled": "broker",
    "FileserverUpdate": "gitfs updater",
    "Maintenance": "pillar updater",
}


class Remote:
    """A repository in which each file says which push it is from, as ``name@number``."""

    def __init__(self, folder, name):
        self.name, self.version = name, 0
        self._repository = Repository(folder / name, self._files(0))
        self._lock = threading.Lock()

    def push(self, is_forced=False):
        with self._lock:
            self._repository.commit(self._files(self.version + 1))
            if is_forced:
                self._repository.git("commit", "--quiet", "--amend", "--message", "Rewritten")
            self.version += 1
            return self.version

    def _files(self, version):
        name, mark = self.name, f"{self.name}@{version}"
        if name in GITFS:
            shown = " ".join(f"{{{{ pillar.{it}0 }}}}" for it in PILLARS)
            return {f"{name}.sls": f"{mark} {shown}: test.nop\n", f"{name}.txt": mark}
        parts = [f"{name}{number}" for number in range(PILLAR_PARTS)]
        # The pause lets updates fall between the files of one compile.
        pause = "{% do salt['test.sleep'](0.05) %}"
        files = {f"{part}.sls": f"{pause}{part}: {mark}\n" for part in parts}
        return {"top.sls": f"base: {{'*': {parts}}}\n", **files}


class Site:
    """Whatever it starts is ended by `cleanup`, an ``ExitStack``."""

    def __init__(self, folder, cleanup, hotpath=True):
        self.journal = Journal(folder / "journal")
        self._cleanup = cleanup
        self.remotes = {name: Remote(folder / "git", name) for name in GITFS + PILLARS}
        daemon = cleanup.enter_context(GitDaemon(folder / "git"))
        web = cleanup.enter_context(HttpServer(folder / "git"))
        ports = {"states": daemon.port, "formula": web.port, "secrets": daemon.port}
        #: What stands between the master and each remote that can stall.
        self.relays = {name: cleanup.enter_context(Relay(port)) for name, port in ports.items()}

        paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(_HERE.parents[1])]
        common = {
            "env": {"PYTHONPATH": os.pathsep.join(filter(None, paths))},
            "hotpath": hotpath,
            "module_dirs": [str(_HERE / "taps")],
            "soak_journal": str(self.journal.path),
        }
        self.master = self._make_master(folder, common)
        #: The master's ``cachedir``.
        self.disk = cleanup.enter_context(SmallDisk(Path(self.master.config["cachedir"])))
        self.minions = [self._make_minion(folder / it, common) for it in ("web", "db", "cache")]
        in_config, in_pillar, self.overflowing = self.minions
        in_config.configure(beacons=_beacons(in_config))
        self.master.set_pillar(in_pillar, {"beacons": _beacons(in_pillar)})
        self.overflowing.configure(
            beacons=_beacons(self.overflowing), hotpath_inotify_backlog=SMALL_BACKLOG
        )
        #: What carries one minion's requests, and can be slowed.
        self.link = cleanup.enter_context(Relay(self.master.config["ret_port"]))
        self.link.limits_both_ways = True
        in_pillar.configure(master_port=self.link.port)
        self.daemons = [self.master, *self.minions]
        #: The process that was started for each daemon, while that is up.
        self.supervisors = {}
        #: The process that runs each minion.
        self.loops = {}

    def _make_master(self, folder, common):
        def url(scheme, name):
            return f"{scheme}://{HOST}:{self.relays[name].port}/{name}"

        master = Master(
            folder / "master",
            fileserver_backend=["git", "roots"],
            gitfs_remotes=[url("git", "states"), url("http", "formula")],
            ext_pillar=[
                {"soak_witness": "before"},
                {"git": [f"master {url('git', 'secrets')}"]},
                {"git": [f"master file://{folder}/git/settings"]},
                {"soak_witness": "after"},
            ],
            gitfs_update_interval=2,
            git_pillar_update_interval=2,
            loop_interval=3,
            hotpath_git_timeout=10,
            hotpath_broker_memory_mb=BROKER_MEMORY_MB,
            keep_jobs_seconds=300,
            worker_threads=STAFF["worker"],
            # Salt would start both updaters anew each hour, and so hide their growth.
            maintenance_interval=10**8,
            fileserver_interval=10**8,
            **common,
        )
        (master.states / "top.sls").write_text(f"base: {{'*': {list(GITFS)}}}")
        (master.states / LARGE_FILE).write_bytes(os.urandom(1 << 20))
        return master

    def _make_minion(self, root, common):
        (root / "watched").mkdir(parents=True)
        return Minion(
            root,
            self.master,
            # Salt 3006.6 repeats a batch after this long. By default, load alone could cause that.
            return_retry_timer=20,
            return_retry_timer_max=20,
            # These only shorten the pauses after a restart of the master.
            acceptance_wait_time=2,
            random_reauth_delay=2,
            recon_max=1000,
            **common,
        )

    def start(self):
        for daemon in self.daemons:
            self._cleanup.callback(daemon.stop)
        self.start_master()
        for minion in self.minions:
            minion.spawn()
        for minion in self.minions:
            wait_for(lambda it=minion: self._has_beacons(it), f"{minion.id} to start", PATIENCE, 1)
            self.supervisors[minion] = psutil.Process(minion.process.pid)
            self.loops[minion] = minion.loop_pid

    def _has_beacons(self, minion):
        """Changes count only from here on."""
        (watched(minion) / f"early-{time.monotonic()}").touch()
        return any(it.minion == minion.id for it in self.journal["event"])

    def start_master(self):
        self.master.spawn()
        supervisor = psutil.Process(self.master.process.pid)

        def is_complete():
            roles = list(self.children(supervisor).values())
            return all(roles.count(role) == count for role, count in STAFF.items())

        wait_for(is_complete, "the master's processes", PATIENCE, interval=0.5)
        wait_for(self.master.is_ready, "the master to answer", PATIENCE, interval=0.5)
        self.supervisors[self.master] = supervisor

    def children(self, supervisor):
        """Return the role of each long-lived process under `supervisor`, oldest first."""
        try:
            family = {it.pid: it for it in supervisor.children(recursive=True) if is_alive(it)}
        except psutil.NoSuchProcess:
            return {}
        return {
            family[it.pid]: _ROLES.get(it.target, it.target)
            for it in self.journal["process"]
            if it.pid in family and it.birth == birth(it.pid)
        }

    def in_role(self, role):
        children = self.children(self.supervisors[self.master])
        return [it for it, its_role in children.items() if its_role == role]

    def publish(self, minion, function, *arguments):
        """Ask for a job, as ``salt --async`` does. Nothing comes of it while the master is away."""
        config = self.master.config
        try:
            key = Path(config["cachedir"], f".{config['user']}_key").read_text()
        except FileNotFoundError:
            return
        job = {"tgt": minion.id, "tgt_type": "glob", "fun": function, "arg": list(arguments)}
        load = {"cmd": "publish", "key": key, "user": config["user"], "ret": "", "jid": "", **job}
        with zmq.Context.instance().socket(zmq.REQ) as asker:
            asker.linger = 0
            asker.connect(f"tcp://{config['interface']}:{config['ret_port']}")
            asker.send(salt.payload.dumps({"enc": "clear", "version": 3, "load": load}))
            asker.poll(3000)


def watched(minion):
    return minion.root / "watched"


def _beacons(minion):
    mask = ["create", "modify", "moved_to", "delete"]
    watch = {"mask": mask, "recurse": True, "auto_add": True}
    return {"inotify": [{"files": {str(watched(minion)): watch}}]}
