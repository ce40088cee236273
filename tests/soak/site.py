"""The system under test: a master, three minions and four git remotes, all on loopback."""

import functools
import os
import threading
import time
from pathlib import Path

import psutil
import salt.payload
import zmq

from tests.soak.disk import SmallDisk
from tests.soak.journal import Journal, start_time
from tests.support.daemons import Master, Minion, is_alive
from tests.support.git import Repository
from tests.support.git_servers import HOST, GitDaemon, HttpServer, Relay
from tests.support.waiting import wait_for

GITFS = ("states", "formula")
PILLARS = ("secrets", "settings")
#: How many files a pillar repository has. Each states the version of its commit.
PILLAR_FILES = 4
#: ``hotpath_inotify_backlog`` of the one minion whose backlog is meant to overflow.
SMALL_BACKLOG = 200
#: ``hotpath_broker_memory_mb``. It is small, so that a few slow peers exceed it.
BROKER_MEMORY_MB = 16
#: A file that fills one file server chunk (1 MiB), for slow peers to download.
LARGE_FILE = "large"
#: The types of master process that faults target, and how many the master has of each.
PROCESS_COUNTS = {"worker": 3, "broker": 1, "gitfs updater": 1, "pillar updater": 1}
#: The seconds allowed for any recovery. Salt tries a request three times, for a minute each.
RECOVERY_TIMEOUT = 300

_HERE = Path(__file__).parent
#: The type of a master's child process, by the class or function that Salt started it with.
_PROCESS_TYPES = {
    "MWorker": "worker",
    "RequestServer.zmq_device": "broker",
    "RequestServer.zmq_device_pooled": "broker",
    "FileserverUpdate": "gitfs updater",
    "Maintenance": "pillar updater",
}


class Remote:
    """A git repository in which each file names the push that wrote it, as ``name@number``."""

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
        name, marker = self.name, f"{self.name}@{version}"
        if name in GITFS:
            shown = " ".join(f"{{{{ pillar.{pillar}0 }}}}" for pillar in PILLARS)
            return {f"{name}.sls": f"{marker} {shown}: test.nop\n", f"{name}.txt": marker}
        parts = [f"{name}{number}" for number in range(PILLAR_FILES)]
        # The sleep lets a git update happen between two files of one pillar compile.
        pause = "{% do salt['test.sleep'](0.05) %}"
        files = {f"{part}.sls": f"{pause}{part}: {marker}\n" for part in parts}
        return {"top.sls": f"base: {{'*': {parts}}}\n", **files}


class Site:
    """The daemons and git servers. `cleanup`, an ``ExitStack``, stops all that the site starts."""

    def __init__(self, folder, cleanup, hotpath=True):
        self.journal = Journal(folder / "journal")
        self._cleanup = cleanup
        self.remotes = {name: Remote(folder / "git", name) for name in GITFS + PILLARS}
        daemon = cleanup.enter_context(GitDaemon(folder / "git"))
        web = cleanup.enter_context(HttpServer(folder / "git"))
        ports = {"states": daemon.port, "formula": web.port, "secrets": daemon.port}
        #: The TCP relay in front of each network remote, through which faults stall or slow it.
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
        self.minions = [self._make_minion(folder / name, common) for name in ("web", "db", "cache")]
        in_config, in_pillar, self.overflowing_minion = self.minions
        in_config.configure(beacons=_beacons(in_config))
        self.master.set_pillar(in_pillar, {"beacons": _beacons(in_pillar)})
        self.overflowing_minion.configure(
            beacons=_beacons(self.overflowing_minion), hotpath_inotify_backlog=SMALL_BACKLOG
        )
        #: The TCP relay that carries one minion's requests, through which faults slow them.
        self.request_relay = cleanup.enter_context(Relay(self.master.config["ret_port"]))
        self.request_relay.limits_both_ways = True
        in_pillar.configure(master_port=self.request_relay.port)
        self.daemons = [self.master, *self.minions]
        #: The top process of each daemon that is up.
        self.supervisors = {}
        #: The pid that runs each minion's event loop.
        self.minion_pids = {}

    def _make_master(self, folder, common):
        def url(scheme, name):
            return f"{scheme}://{HOST}:{self.relays[name].port}/{name}"

        master = Master(
            folder / "master",
            fileserver_backend=["git", "roots"],
            gitfs_remotes=[url("git", "states"), url("http", "formula")],
            ext_pillar=[
                {"soak_pillar_tap": "before"},
                {"git": [f"master {url('git', 'secrets')}"]},
                {"git": [f"master file://{folder}/git/settings"]},
                {"soak_pillar_tap": "after"},
            ],
            gitfs_update_interval=2,
            git_pillar_update_interval=2,
            loop_interval=3,
            hotpath_git_timeout=10,
            hotpath_broker_memory_mb=BROKER_MEMORY_MB,
            keep_jobs_seconds=300,
            worker_threads=PROCESS_COUNTS["worker"],
            # By default Salt restarts both updaters every hour, which would hide their leaks.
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
            # Salt 3006.6 resends a batch of events after this many seconds. With the default, load
            # alone could cause a resend.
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
            has_beacons = functools.partial(self._has_beacons, minion)
            wait_for(has_beacons, f"{minion.id} to start", RECOVERY_TIMEOUT, 1)
            self.supervisors[minion] = psutil.Process(minion.process.pid)
            self.minion_pids[minion] = minion.loop_pid

    def _has_beacons(self, minion):
        """Return whether the minion's beacon reports yet. Earlier changes are not accounted for."""
        (watched(minion) / f"early-{time.monotonic()}").touch()
        return any(event.minion == minion.id for event in self.journal["event"])

    def start_master(self):
        self.master.spawn()
        supervisor = psutil.Process(self.master.process.pid)

        def is_complete():
            types = list(self.children(supervisor).values())
            return all(
                types.count(process_type) == count for process_type, count in PROCESS_COUNTS.items()
            )

        wait_for(is_complete, "the master's processes", RECOVERY_TIMEOUT, interval=0.5)
        wait_for(self.master.is_ready, "the master to answer", RECOVERY_TIMEOUT, interval=0.5)
        self.supervisors[self.master] = supervisor

    def children(self, supervisor):
        """Return ``{process: type}`` for the long-lived children of `supervisor`, oldest first."""
        try:
            descendants = {
                child.pid: child for child in supervisor.children(recursive=True) if is_alive(child)
            }
        except psutil.NoSuchProcess:
            return {}
        return {
            descendants[record.pid]: _PROCESS_TYPES.get(record.target, record.target)
            for record in self.journal["process"]
            if record.pid in descendants and record.start_time == start_time(record.pid)
        }

    def master_processes(self, process_type):
        """Return the master's processes of one type, oldest first."""
        children = self.children(self.supervisors[self.master])
        return [child for child, child_type in children.items() if child_type == process_type]

    def publish(self, minion, function, *arguments):
        """Publish a job, as ``salt --async`` does. The job is dropped if the master is down."""
        config = self.master.config
        try:
            key = Path(config["cachedir"], f".{config['user']}_key").read_text()
        except FileNotFoundError:
            return
        job = {"tgt": minion.id, "tgt_type": "glob", "fun": function, "arg": list(arguments)}
        load = {"cmd": "publish", "key": key, "user": config["user"], "ret": "", "jid": "", **job}
        with zmq.Context.instance().socket(zmq.REQ) as socket:
            socket.linger = 0
            socket.connect(f"tcp://{config['interface']}:{config['ret_port']}")
            socket.send(salt.payload.dumps({"enc": "clear", "version": 3, "load": load}))
            socket.poll(3000)


def watched(minion):
    return minion.root / "watched"


def _beacons(minion):
    mask = ["create", "modify", "moved_to", "delete"]
    watch = {"mask": mask, "recurse": True, "auto_add": True}
    return {"inotify": [{"files": {str(watched(minion)): watch}}]}
