"""Simulated minions on slow links, and a network namespace in which slow downloads show.

On plain loopback the kernel buffers megabytes for each connection, so a master hands over a whole
reply at once, however slowly it is read. Run a test through `in_small_buffer_network` to prevent
that. Slow uploads show on any network.
"""

import contextlib
import fcntl
import os
import resource
import socket
import struct
import sys
import threading
import time
from pathlib import Path

GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
HANDSHAKE = GREETING + b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03REQ"

_MORE, _LONG, _COMMAND = 1, 2, 4
_PONG = b"\x04\x05\x04PONG"
_STEP_SECONDS = 0.25
_BUFFER_SIZE = 32 << 10
#: How many bytes of each reply are kept, unless `keep_replies` is set.
_KEPT_SIZE = 256


def header(size):
    """Return the ZMTP envelope and frame header that go before a request of `size` bytes."""
    return b"\x01\x00\x02" + size.to_bytes(8, "big")


def in_small_buffer_network(*command):
    """Wrap `command` to run as root in its own network namespace, with ``tcp_wmem`` at 128 KiB."""
    # Isolated mode, since modules in this file's folder would shadow the standard library's.
    python = [sys.executable, "-I", __file__]
    return ["unshare", "--map-root-user", "--net", *python, *map(str, command)]


def _set_up_network():
    set_flags, is_up = 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, set_flags, struct.pack("16sH22x", b"lo", is_up))
    Path("/proc/sys/net/ipv4/tcp_wmem").write_text(f"4096 16384 {128 << 10}")


@contextlib.contextmanager
def peak_growth(process):
    """Yield a function that, after the block, returns the peak growth of the RSS of `process`."""
    folder, before = Path(f"/proc/{process.pid}"), process.memory_info().rss
    (folder / "clear_refs").write_text("5")  # Resets the kernel's record of the peak.
    yield lambda: peak - before
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) << 10


class SlowPeers:
    """Connections that each send and read `rate` bytes a second, driven by one thread.

    Each connection runs from its `add` to the end of the ``with`` block.
    """

    def __init__(self, master, rate, *, keep_replies=False):
        #: Each reply that has been read to its end. Without `keep_replies`, only its start.
        self.replies = []
        #: The error of each connection that the master closed.
        self.cut_off = []
        self.bytes_moved = 0
        self._address = master.config["interface"], master.config["ret_port"]
        self._rate = rate
        self._kept_size = sys.maxsize if keep_replies else _KEPT_SIZE
        self._peers = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()
        for peer in self._peers:
            peer.socket.close()

    def add(self, requests):
        """Open a connection that sends `requests`, each after the reply to the one before."""
        self._peers.append(_Peer(self._address, iter(requests), self._kept_size))

    def download(self, member, path, times=1):
        """Have `member` fetch the first chunk of a file."""
        fields = {"path": path, "loc": 0, "saltenv": "base"}
        self.add(member.request("_serve_file", **fields) for _ in range(times))

    def upload(self, member, size, times=1):
        """Have `member` send a job return of `size` bytes."""
        self.add(return_request(member, size) for _ in range(times))

    def set_rate(self, rate):
        self._rate = rate

    @property
    def downloading(self):
        """How many connections are in the middle of a reply."""
        return sum(peer.is_in_reply for peer in self._peers)

    @property
    def unfinished(self):
        return sum(not peer.has_ended for peer in self._peers)

    def _run(self):
        last = time.monotonic()
        while not self._stopping.wait(max(0, last + _STEP_SECONDS - time.monotonic())):
            elapsed = time.monotonic() - last
            last += elapsed
            for peer in [peer for peer in self._peers if not peer.has_ended]:
                try:
                    self.bytes_moved += peer.move(max(1, int(self._rate * elapsed)), self.replies)
                except OSError as error:
                    peer.has_ended = True
                    self.cut_off.append(error)


def return_request(member, size):
    jid = time.strftime("%Y%m%d%H%M%S") + f"{time.time_ns() // 1000 % 10**6:06}"
    return member.request("_return", jid=jid, fun="test.echo", **{"return": "x" * size})


class _Peer:
    def __init__(self, address, requests, kept_size):
        self.socket = socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
            self.socket.setsockopt(socket.SOL_SOCKET, option, _BUFFER_SIZE)
        self.socket.connect(address)
        self.socket.sendall(HANDSHAKE)
        self.socket.setblocking(False)
        self.has_ended = self.is_in_reply = False
        self._requests, self._kept_size = requests, kept_size
        self._outbox = []
        self._ask()
        self._parser = self._parse()
        self._missing, self._piece = next(self._parser), bytearray()

    def move(self, allowance, replies):
        """Send and read at most `allowance` bytes, and return how many were transferred."""
        self._replies, left = replies, allowance
        try:
            while left and self._outbox:
                count = self.socket.send(self._outbox[0][:left])
                left -= count
                self._outbox[0] = self._outbox[0][count:]
                if not self._outbox[0]:
                    del self._outbox[0]
            while left and not self.has_ended:
                data = self.socket.recv(min(left, self._missing, 1 << 20))
                if not data:
                    raise ConnectionError("the master closed the connection")
                left -= len(data)
                self._missing -= len(data)
                self._piece += data[: self._kept_size - len(self._piece)]
                while not self._missing:
                    self._missing, self._piece = self._parser.send(self._piece), bytearray()
        except BlockingIOError:
            pass
        return allowance - left

    def _ask(self):
        request = next(self._requests, None)
        self.has_ended = request is None
        if request is not None:
            self._outbox += [header(len(request)), memoryview(request)]

    def _parse(self):
        """A generator that parses ZMTP: it yields a number of bytes, and is sent those bytes."""
        yield len(GREETING)
        while True:
            (flags,) = yield 1
            size = int.from_bytes((yield 8 if flags & _LONG else 1), "big")
            self.is_in_reply = not flags & (_MORE | _COMMAND)
            frame = yield size
            if self.is_in_reply:
                self.is_in_reply = False
                self._replies.append(bytes(frame))
                self._ask()
            elif flags & _COMMAND and frame.startswith(b"\x04PING"):
                self._outbox.append(_PONG)


if __name__ == "__main__":
    _set_up_network()
    # Salt's daemons check that they run as the configured user, which tests take from here.
    os.environ.update(USER="root", LOGNAME="root")
    os.execvp(sys.argv[1], sys.argv[1:])
