"""An event loop and a fake master, for tests of the request client that need no daemon."""

import asyncio
import contextlib
import ctypes
import gc
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import salt.channel.client
import salt.payload
import salt.transport
import salt.version
import zmq

from saltext.hotpath._core import compat

IS_3006_6 = salt.version.__version__ == "3006.6"
#: A load that a `Peer` never answers.
DROP = {"drop": True}
#: Our logger, and those of the event loop under a client and of the channel above it.
CLIENT_LOGGERS = (
    "saltext",
    "asyncio",
    "tornado",
    "salt.channel",
    "salt.ext.tornado",
    "salt.transport",
    "salt.utils.asynchronous",
)


class Loop:
    """An event loop of the kind that this Salt uses. It runs only during a call of its methods."""

    def __init__(self):
        self.io_loop = compat.tornado("ioloop").IOLoop(make_current=False)
        self.asyncio = getattr(self.io_loop, "asyncio_loop", None)
        self.gen = compat.tornado("gen")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.asyncio:
            tasks = asyncio.all_tasks(self.asyncio)
            for task in tasks:
                task.cancel()
            self.run(lambda: asyncio.gather(*tasks, return_exceptions=True))
        self.io_loop.close(all_fds=True)

    def client(self, uri, **opts):
        opts = {"transport": "zeromq", "master_uri": uri, "hotpath": True, **opts}
        opts = {key: value for key, value in opts.items() if value is not None}
        return salt.transport.request_client(opts, io_loop=self.io_loop)

    def run(self, function, *arguments, **keywords):
        """Call `function` on the loop, and wait for what it returns."""
        return self.io_loop.run_sync(lambda: function(*arguments, **keywords), timeout=120)

    def start(self, function, *arguments, **keywords):
        """Call `function` on the loop, and return a future for what it returns."""
        futures = []
        self.run(lambda: futures.append(self.gen.convert_yielded(function(*arguments, **keywords))))
        return futures[0]

    def finish(self, future):
        """Return the future's result or its exception."""
        try:
            return self.run(lambda: future)
        except Exception as error:
            if not future.done():
                raise
            return error

    def idle(self, seconds):
        self.run(self.gen.sleep, seconds)

    def until(self, condition, what):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, f"waited too long for {what}"
            self.idle(0.005)


class Peer:
    """A fake master: a ROUTER socket that echoes each load, or replies with `answer` if given.

    A key in the load changes that:

    - ``drop``: never reply.
    - ``hold``: delay the reply until just before the next reply.
    - ``frames``: reply with these frames, given in hex.
    """

    def __init__(self, host="127.0.0.1", port="*", answer=None):
        self.loads = []
        #: When each load arrived.
        self.times = []
        self._answer = answer and salt.payload.dumps(answer)
        #: The ZeroMQ identity of the connection that each load arrived on.
        self.senders = []
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger = 0
        self._socket.ipv6 = "[" in host
        self._socket.bind(f"tcp://{host}:{port}")
        self.uri = self._socket.last_endpoint.decode()
        self.port = int(self.uri.rpartition(":")[2])
        self._thread = threading.Thread(target=self._serve)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._context.term()
        self._thread.join()

    def _serve(self):
        held = []
        with self._socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                sender, empty, payload = self._socket.recv_multipart()
                load = salt.payload.loads(payload)
                self.senders.append(sender)
                self.times.append(time.monotonic())
                self.loads.append(load)
                directives = load if isinstance(load, dict) else {}
                if "drop" in directives:
                    continue
                frames = [bytes.fromhex(frame) for frame in directives.get("frames", [])]
                held.append([sender, empty, *(frames or [self._answer or payload])])
                while held and "hold" not in directives:
                    self._socket.send_multipart(held.pop(0))


def attempt(loop, client, load, timeout=60):
    """Send `load`, and return the reply or the exception."""
    return loop.finish(loop.start(client.send, load, timeout=timeout))


def send_until_answered(loop, client, load):
    """Send until the reply comes. Stock 3008 allows only 0.3 seconds to connect."""
    loop.until(lambda: attempt(loop, client, load, timeout=5) == load, "a reply")


def send_unanswered(loop, peer, client, load, timeout=60):
    """Send a load that the peer will not answer yet. Return its future once the peer has it."""
    future = loop.start(client.send, load, timeout=timeout)
    loop.until(lambda: load in peer.loads, "the request to arrive")
    return future


def send_together(loop, client, *requests):
    """Send each ``(load, timeout)`` in one iteration of the loop, and return their futures."""
    futures = []
    sends = (client.send(load, timeout=timeout) for load, timeout in requests)
    loop.run(lambda: futures.extend(map(loop.gen.convert_yielded, sends)))
    return futures


def channel_to(peer):
    opts = {"transport": "zeromq", "master_uri": peer.uri, "hotpath": True}
    return salt.channel.client.ReqChannel.factory(opts, crypt="clear")


def connections_to(port):
    """Return this process's TCP connections to `port` of 127.0.0.1.

    Matching only the port would also find the peer's end of a connection from another address, if
    that client's ephemeral port happened to have the same number.
    """
    process = psutil.Process()
    return [
        connection
        for connection in process.net_connections("tcp")
        if connection.raddr == ("127.0.0.1", port)
    ]


def descriptors():
    """Return the target of each open descriptor of this process, as /proc shows it."""
    targets = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{name}"))
    return targets


def allocated():
    """Estimate the bytes allocated. The resident size would also count memory that was freed."""

    class Heap(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_int * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = Heap
    gc.collect()
    _, _, _, _, mapped, _, _, from_arenas, _, _ = mallinfo().fields
    return mapped + from_arenas + 64 * sys.getallocatedblocks()


def run_script(script, *arguments):
    """Run Python code in a new interpreter, and return the JSON on its last line."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=240,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
