"""Simulated minions, which sign in to a real master and send the requests that Salt's would.

They need no daemon, so one process can play thousands of them.
"""

import contextlib
import hashlib
import time
import uuid

import psutil
import salt.config
import salt.crypt
import salt.payload
import zmq

from tests.support.daemons import Master, Minion
from tests.support.waiting import wait_for

#: The content of the file ``salt://probe``, for `Member.cheap_request`.
PROBE = b"A file whose hash is a cheap thing to ask for."
PROBE_HASH = {"hsum": hashlib.sha256(PROBE).hexdigest(), "hash_type": "sha256"}

#: An external pillar that logs each render to a file. The request's grains control it: it sleeps
#: for ``seconds``, blocks while the file ``gate`` exists, and raises if ``fail`` is set.
EXT_PILLAR = """
import os, time

def ext_pillar(minion_id, pillar, renders):
    with open(renders, "a") as file:
        file.write(f"{minion_id} {__grains__.get('name')} {os.getpid()}\\n")
    time.sleep(__grains__.get("seconds", 0))
    while os.path.exists(__grains__.get("gate", "")):
        time.sleep(0.02)
    if __grains__.get("fail"):
        raise RuntimeError("told to fail")
    return {"for": minion_id}
"""


class PillarMaster(Master):
    """A master that has `EXT_PILLAR` and serves the file ``salt://probe``."""

    def __init__(self, root, **config):
        modules = root / "modules"
        (modules / "pillar").mkdir(parents=True)
        (modules / "pillar" / "obedient.py").write_text(EXT_PILLAR)
        self._renders = root / "renders"
        self._renders.touch()
        pillars = [{"obedient": str(self._renders)}]
        super().__init__(root, module_dirs=[str(modules)], ext_pillar=pillars, **config)
        (self.states / "probe").write_bytes(PROBE)

    def renders(self, name=None):
        """Return ``(minion id, name grain, worker pid)`` for each pillar render so far."""
        *lines, _unfinished = self._renders.read_text().split("\n")
        rows = [line.split() for line in lines]
        return [(row[0], row[1], int(row[2])) for row in rows if name in (None, row[1])]

    def queue_process(self):
        """Return the process that listens on the request port, or None."""
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                for connection in process.net_connections("tcp"):
                    is_listening = connection.status == "LISTEN"
                    if is_listening and connection.laddr.port == self.config["ret_port"]:
                        return process
        return None


class Fleet:
    """What the simulated minions of one master share: a key pair and a ZeroMQ context."""

    def __init__(self, root, master, **config):
        host = master.config["interface"]
        self.uri = f"tcp://{f'[{host}]' if ':' in host else host}:{master.config['ret_port']}"
        self.opts = {**Minion(root, master, **config).opts, "master_uri": self.uri}
        (root / "pki").mkdir(exist_ok=True)
        self.auth = salt.crypt.SAuth(self.opts)
        self.token = self.auth.gen_token(b"salt")
        self.version = 3 if "request_server_ttl" in salt.config.DEFAULT_MASTER_OPTS else 2
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 20_000)
        self._sockets = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.hang_up()
        self.context.term()

    def hang_up(self):
        """Close every connection that the fleet has opened."""
        while self._sockets:
            self._sockets.pop().close(linger=0)

    def connect(self, kind=zmq.DEALER, **options):
        socket = self.context.socket(kind)
        self._sockets.append(socket)
        for name, value in {"rcvtimeo": 90_000, "ipv6": "[" in self.uri, **options}.items():
            setattr(socket, name, value)
        socket.connect(self.uri)
        return socket

    def send(self, *requests, **options):
        """Send the requests on a new connection, and return its socket."""
        socket = self.connect(**options)
        for request in requests:
            socket.send_multipart([b"", request])
        return socket

    def ask(self, request):
        """Send one request on a new connection, and return the deserialized reply."""
        with self.send(request) as socket:
            return receive(socket)

    def clear(self, load):
        """Serialize `load` as an unencrypted request."""
        return salt.payload.dumps({"enc": "clear", "load": load, "version": self.version})

    def sign_in(self, minion_id):
        member = Member(self, minion_id)
        member.accept(self.ask(member.sign_in_request()))
        return member


def receive(socket):
    return salt.payload.loads(socket.recv_multipart()[-1])


class Member:
    """One simulated minion. It builds requests and decrypts replies; `Fleet` carries them."""

    def __init__(self, fleet, minion_id):
        self.fleet = fleet
        self.id = minion_id
        self.version = fleet.version

    def sign_in_request(self):
        self._sign_in = {**self.fleet.auth.minion_sign_in_payload(), "id": self.id}
        return self.fleet.clear(self._sign_in)

    def accept(self, reply):
        """Take the keys from the master's reply to the last `sign_in_request`."""
        self._keys = self.fleet.auth.handle_signin_response(self._sign_in, reply)
        assert isinstance(self._keys, dict), reply

    def _cipher(self):
        key = self._keys["session" if self.version > 2 else "aes"]
        return salt.crypt.Crypticle(self.fleet.opts, key)

    def request(self, command, **fields):
        load = {"cmd": command, "id": self.id, "tok": self.fleet.token, "nonce": uuid.uuid4().hex}
        outer = {"enc": "aes", "version": self.version}
        if self.version > 2:
            load["ts"] = int(time.time())
            outer["id"] = self.id
        return salt.payload.dumps({**outer, "load": self._cipher().dumps({**load, **fields})})

    def pillar_request(self, **grains):
        return self.request("_pillar", grains=grains, saltenv=None, ver="2")

    def cheap_request(self, **fields):
        return self.request("_file_hash", path="probe", saltenv="base", **fields)

    def event_request(self, tag, data):
        return self.request("_minion_event", tag=tag, data=data)

    def read(self, reply):
        """Decrypt the reply to anything but a pillar request."""
        return salt.payload.loads(self._cipher().decrypt(reply)[len("pickle::") + 32 :])

    def read_pillar(self, reply):
        private = self.fleet.auth.get_keys()
        if self.fleet.version > 2:
            key = private.decrypt(reply["key"], self.fleet.opts["encryption_algorithm"])
        else:
            key = salt.crypt.PKCS1_OAEP.new(private).decrypt(reply["key"])
        signed = salt.crypt.Crypticle(self.fleet.opts, key).loads(reply["pillar"])
        return salt.payload.loads(signed["data"])["pillar"]


@contextlib.contextmanager
def stuck_workers(master, member, count):
    """Block `count` workers in pillar renders. Yield the clients' sockets and workers' pids."""
    name = uuid.uuid4().hex
    gate = master.root / name
    gate.touch()
    try:
        requests = [member.pillar_request(name=name, gate=str(gate)) for _ in range(count)]
        sockets = [member.fleet.send(request) for request in requests]
        wait_for(lambda: len(master.renders(name)) == count, "the workers to be stuck")
        yield sockets, [pid for _, _, pid in master.renders(name)]
    finally:
        gate.unlink()
