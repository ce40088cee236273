"""Records the events on a master's event bus."""

import socket
import time

import msgpack
import salt.utils.event
import salt.version

from tests.support.waiting import wait_for

#: Config for a master whose event bus keeps a minion's events in order. Each worker has its own
#: connection to the bus, and a bus that has fallen behind reads those connections in any order.
ORDERED = {"worker_threads": 1}


class Events:
    """Records a master's events from the moment of its creation."""

    def __init__(self, master):
        opts = master.opts
        if salt.version.__version_info__[0] == 3007:
            self._bus = PersistentListener(opts["sock_dir"])
        else:
            self._bus = salt.utils.event.get_master_event(opts, opts["sock_dir"], listen=True)
        self._events = []
        wait_for(lambda: self._bus.connect_pub(timeout=5), "the event bus")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._bus.destroy()

    def seen(self, prefix):
        """Return ``(tag, data)`` of each event so far whose tag starts with `prefix`."""
        deadline = time.monotonic() + 1
        while time.monotonic() < deadline:
            event = self._bus.get_event(wait=0.05, full=True)
            if event is None:
                break
            self._events.append((event["tag"], event["data"]))
        return [(tag, data) for tag, data in self._events if tag.startswith(prefix)]


class PersistentListener:
    """A listener for Salt 3007's event bus that stays connected.

    Salt 3007's own listener reconnects after each wait, and misses the events in between.
    """

    def __init__(self, sock_dir):
        self._path = f"{sock_dir}/master_event_pub.ipc"
        self._socket = self._frames = None

    def connect_pub(self, timeout):
        if self._socket is None:
            self._socket, self._frames = socket.socket(socket.AF_UNIX), msgpack.Unpacker(raw=True)
            self._socket.settimeout(timeout)
            if self._socket.connect_ex(self._path):
                self.destroy()
        return self._socket is not None

    def get_event(self, wait, full):
        assert full
        if not self.connect_pub(wait):
            return None
        self._socket.settimeout(wait)
        while (frame := next(self._frames, None)) is None:
            try:
                received = self._socket.recv(65536)
            except TimeoutError:
                return None
            except ConnectionError:
                received = b""
            if not received:
                # The master has stopped. The next call reconnects if it is back.
                self.destroy()
                return None
            self._frames.feed(received)
        tag, data = salt.utils.event.SaltEvent.unpack(frame[b"body"])
        return {"tag": tag, "data": data}

    def destroy(self):
        if self._socket is not None:
            self._socket.close()
            self._socket = None
