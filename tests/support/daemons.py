"""Real Salt daemons on loopback, for the tests, the demo, the soak and the benchmarks.

Each daemon runs in its own process group, so that one signal stops or kills it together with its
children.
"""

import contextlib
import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import MappingProxyType

import psutil
import salt.client
import salt.config
import salt.crypt
import salt.payload
import salt.utils.event
import yaml
import zmq

from tests.support.events import Events
from tests.support.ports import free_port
from tests.support.waiting import wait_for

BIN = Path(sys.executable).parent
#: Salt 3008 renamed `gen_keys` to `write_keys`.
_write_keys = getattr(salt.crypt, "write_keys", salt.crypt.gen_keys)


class Node:
    """The folders and config of one Salt daemon. As a context manager, it runs the daemon."""

    role = None
    program = None
    #: The folder with the programs of the Salt version to run.
    bin = BIN
    #: Config that makes the tests faster. Benchmarks leave it empty, to measure Salt's defaults.
    shortcuts = MappingProxyType({})

    def __init__(self, root, config, env=None):
        self.root = Path(root)
        self.conf = self.root / "conf"
        self.conf.mkdir(parents=True, exist_ok=True)
        self.log_file = self.root / "log"
        self.env = {**os.environ, **(env or {})}
        self.process = None
        self.config = {}
        self.configure(
            **{
                "root_dir": str(self.root),
                "user": getpass.getuser(),
                "cachedir": str(self.root / "cache"),
                "pki_dir": str(self.root / "pki"),
                "sock_dir": str(self.root / "s"),  # A socket path has at most 107 bytes.
                "log_file": str(self.log_file),
                "log_level": "warning",
                "log_level_logfile": "warning",
                "enable_fqdns_grains": False,
                "enable_gpu_grains": False,
                "winrepo_remotes": [],
                "winrepo_remotes_ng": [],
                **self.shortcuts,
                **config,
            }
        )

    def configure(self, **changes):
        """Change the config file. A running daemon must be restarted to see the change."""
        self.config.update(changes)
        (self.conf / self.role).write_text(yaml.safe_dump(self.config, sort_keys=False))

    def command(self):
        return [self.bin / self.program, "-c", self.conf]

    def spawn(self):
        """Start the daemon, without waiting until it is ready."""
        with (self.root / "console").open("a") as console:
            self.process = subprocess.Popen(
                self.command(),
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
            )

    def start(self):
        self.spawn()
        try:
            self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def wait_until_ready(self):
        def ready():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.program} exited:\n{(self.root / 'console').read_text()}")
            return self.is_ready()

        wait_for(ready, f"{self.program} to start", timeout=120, interval=0.2)

    def is_ready(self):
        raise NotImplementedError

    def signal(self, number):
        """Signal the daemon and all its children."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        if self.process is None:
            return
        # Jobs leave the process group, so they are killed one by one. SIGSTOP comes first, so that
        # the daemon cannot start another job after its processes have been listed.
        self.signal(signal.SIGSTOP)
        family = self.processes()
        self.signal(signal.SIGKILL)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        self.process.wait()
        self.process = None
        wait_for(lambda: not any(map(is_alive, family)), f"{self.program} to die")
        # At its next start, Salt would take the zombie that the pidfile names for a live daemon.
        for pidfile in self.root.glob(f"var/run/*{self.program}.pid"):
            pidfile.unlink()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def processes(self):
        """Return the daemon and its descendants."""
        try:
            daemon = psutil.Process(self.process.pid)
            return [daemon, *daemon.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def from_each_process(self, read):
        """Return ``read(process)`` for each of the daemon's processes, skipping any that exit."""
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found.append(read(process))
        return found

    def log(self):
        return self.log_file.read_text(errors="replace") if self.log_file.exists() else ""

    def shell(self, program, *arguments):
        """Run one of Salt's programs with this node's config, and return the `CompletedProcess`."""
        return subprocess.run(
            [self.bin / program, "-c", self.conf, *arguments],
            env=self.env,
            capture_output=True,
            text=True,
            timeout=180,
            check=False,
        )

    def cli(self, program, *arguments):
        """Like `shell`, but return the output parsed as JSON."""
        done = self.shell(program, "--out=json", *arguments)
        try:
            return json.loads(done.stdout)
        except ValueError:
            raise RuntimeError(f"{program} printed:\n{done.stdout}{done.stderr}") from None


def is_alive(process):
    """Return whether a process still runs or holds resources.

    A process shows as a zombie once its main thread has exited, although its other threads may
    still hold its locks and ports.
    """
    try:
        is_zombie = process.status() == psutil.STATUS_ZOMBIE
        return process.is_running() and not (is_zombie and process.num_threads() <= 1)
    except psutil.NoSuchProcess:
        return False


class Master(Node):
    """A ``salt-master`` on free ports that accepts every minion's key."""

    role = "master"
    program = "salt-master"

    def __init__(self, root, env=None, **config):
        self.states = Path(root) / "states"
        self.pillar = Path(root) / "pillar"
        self.states.mkdir(parents=True, exist_ok=True)
        self.pillar.mkdir(exist_ok=True)
        defaults = {
            "interface": "127.0.0.1",
            "publish_port": free_port(),
            "ret_port": free_port(),
            "auto_accept": True,
            "worker_threads": 3,
            # With the default of 5 seconds, a client on a busy machine would publish its job again,
            # or give up on the minions.
            "timeout": 60,
            "file_roots": {"base": [str(self.states)]},
            "pillar_roots": {"base": [str(self.pillar)]},
        }
        super().__init__(root, {**defaults, **config}, env)

    @property
    def opts(self):
        return salt.config.master_config(str(self.conf / "master"))

    def is_ready(self):
        """Return whether a worker answers a ping."""
        host = self.config["interface"]
        with zmq.Context() as context, context.socket(zmq.REQ) as probe:
            probe.linger = 0
            probe.ipv6 = ":" in host
            probe.connect(f"tcp://{f'[{host}]' if ':' in host else host}:{self.config['ret_port']}")
            probe.send(salt.payload.dumps({"enc": "clear", "load": {"cmd": "ping"}}))
            return bool(probe.poll(2000))

    def run(self, *arguments):
        return self.cli("salt-run", *arguments)

    def ask(self, minion_id, function, *arguments, timeout=60, **keywords):
        """Run a job on one minion. Return ``{minion_id: result}``, or ``{}`` if it is silent."""
        with salt.client.LocalClient(mopts=self.opts) as client:
            returns = client.cmd(
                minion_id, function, arguments, kwarg=keywords, timeout=timeout, full_return=True
            )
        return {key: value["ret"] for key, value in returns.items() if isinstance(value, dict)}

    def set_pillar(self, minion, pillar):
        """Set the pillar of `minion`, without changing other minions' pillars."""
        (self.pillar / "top.sls").write_text("base: {'*': [{ignore_missing: true}, {{ opts.id }}]}")
        (self.pillar / f"{minion.id}.sls").write_text(yaml.safe_dump(pillar))

    def events(self):
        return Events(self)


class Minion(Node):
    """A ``salt-minion`` whose id is the name of its root folder, unless the config has one."""

    role = "minion"
    program = "salt-minion"

    def __init__(self, root, master=None, env=None, **config):
        """With no `master`, the minion is masterless."""
        self.master = master
        defaults = {"id": Path(root).name, "master": "127.0.0.1"}
        if master is None:
            defaults["file_client"] = "local"
            defaults["file_roots"] = {"base": [str(Path(root) / "states")]}
            defaults["pillar_roots"] = {"base": [str(Path(root) / "pillar")]}
        else:
            defaults["master"] = master.config["interface"]
            defaults["master_port"] = master.config["ret_port"]
            defaults["publish_port"] = master.config["publish_port"]
        super().__init__(root, {**defaults, **config}, env)
        self.id = self.config["id"]

    @property
    def opts(self):
        return salt.config.minion_config(str(self.conf / "minion"))

    def register_with(self, master):
        """Put this minion's public key among the accepted keys of `master`, before any sign-in.

        With ``auto_accept`` alone, a retry that overlaps the first sign-in may be denied: one
        worker reads the key file before the other has finished writing it.
        """
        own, accepted = self.root / "pki", master.root / "pki" / "minions"
        for folder in (own, accepted):
            folder.mkdir(parents=True, exist_ok=True)
        if not (own / "minion.pem").exists():
            _write_keys(str(own), "minion", 2048)
        if not (accepted / self.id).exists():
            shutil.copy(own / "minion.pub", accepted / self.id)

    def spawn(self):
        if self.master:
            self.register_with(self.master)
        super().spawn()

    def start(self):
        with self.master.events() as self._startup:
            super().start()

    def is_ready(self):
        return self._startup.seen(f"salt/minion/{self.id}/start")

    def ask(self, function, *arguments, **keywords):
        """Run a job from the master and return its result."""
        returns = self.master.ask(self.id, function, *arguments, **keywords)
        assert self.id in returns, f"{self.id} did not answer {function}:\n{self.log()}"
        return returns[self.id]

    @property
    def loop_pid(self):
        """The pid that runs the minion's event loop. `self.process` is only its supervisor."""
        return int(Path(self.opts["pidfile"]).read_text())

    def bus(self):
        """Return the minion's own event bus, to fire events on."""
        return salt.utils.event.get_event("minion", opts=self.opts, listen=False)

    def call(self, *arguments):
        return self.cli("salt-call", *arguments)["local"]


class Proxy(Minion):
    """A ``salt-proxy`` with Salt's dummy proxy module."""

    role = "proxy"
    program = "salt-proxy"

    def __init__(self, root, master, **config):
        super().__init__(root, master, proxy={"proxytype": "dummy"}, **config)

    def command(self):
        return [*super().command(), "--proxyid", self.id, "--disable-keepalive"]


@contextlib.contextmanager
def scratch_folder():
    """Yield a temporary folder whose path is short enough for Salt's sockets."""
    with tempfile.TemporaryDirectory(prefix="hotpath-") as folder:
        yield Path(folder)
