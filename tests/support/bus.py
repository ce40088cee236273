"""A raw listener on a master's event bus, which keeps up with any flood."""

import contextlib
import socket
import struct
import threading

import msgpack
import salt.transport.frame
import salt.utils.event
import salt.version

from tests.support.waiting import wait_for

#: Whether this Salt's publisher puts a length before each frame. Only late releases of 3006 do.
_HAS_LENGTHS = salt.version.__version_info__[0] == 3006 and (
    salt.transport.frame.frame_msg_ipc(b"")[0] == 0
)


def connect(master):
    """Return a socket on which the bus of `master` sends each event."""
    if master.config.get("ipc_mode") == "tcp":
        family, address = socket.AF_INET, ("127.0.0.1", master.config["tcp_master_pub_port"])
    else:
        family, address = socket.AF_UNIX, f"{master.config['sock_dir']}/master_event_pub.ipc"
    connection = socket.socket(family)
    wait_for(lambda: connection.connect_ex(address) == 0, "the bus's socket")
    return connection


class BusRecorder:
    """Records the bytes of a master's event bus, in a thread."""

    def __init__(self, master):
        self._socket = connect(master)
        self._chunks = []
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()
        with salt.utils.event.get_event("master", opts=master.opts, listen=False) as bus:
            wait_for(lambda: bus.fire_event({}, "probe") and self.count("probe"), "the bus")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._socket.close()

    def _read(self):
        with contextlib.suppress(OSError):
            while chunk := self._socket.recv(1 << 20):
                self._chunks.append(chunk)

    def received(self):
        return b"".join(self._chunks)

    def count(self, text):
        return self.received().count(text.encode())

    def frames(self):
        """Return the bytes of each whole frame so far, without any length."""
        data, frames, start = self.received(), [], 0
        if _HAS_LENGTHS:
            while len(data) >= start + 4:
                end = start + 4 + struct.unpack_from(">I", data, start)[0]
                frames += [data[start + 4 : end]] if end <= len(data) else []
                start = end
            return frames
        unpacker = msgpack.Unpacker(raw=True)
        unpacker.feed(data)
        for _ in unpacker:
            frames.append(data[start : unpacker.tell()])
            start = unpacker.tell()
        return frames

    def events(self, prefix):
        """Return ``(tag, data)`` of each event so far whose tag starts with `prefix`."""
        bodies = (msgpack.unpackb(frame, raw=True)[b"body"] for frame in self.frames())
        wanted = (body for body in bodies if body.startswith(prefix.encode()))
        return [salt.utils.event.SaltEvent.unpack(body) for body in wanted]
