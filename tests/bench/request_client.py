"""Compares the request client's CPU time with stock's: ``python -m tests.bench.request_client``.

Times are those of the whole process, native threads included. The echo server is another process.
"""

import functools
import itertools
import subprocess
import sys
import time

import salt.payload
import zmq

from tests.bench.table import OURS, SIDES, Table
from tests.support.requests import Loop

ROUNDS = 7
ECHO = """
import zmq
socket = zmq.Context().socket(zmq.ROUTER)
print(socket.bind_to_random_port("tcp://127.0.0.1"), flush=True)
zmq.proxy(socket, socket)
"""


def one_by_one(loop, connect, load, count):
    client = connect()
    for _ in range(count):
        assert (yield client.send(load)) == load
    client.close()


def many_at_once(loop, connect, load, count):
    client = connect()
    for _ in range(count // 64):
        assert (yield [client.send(load) for _ in range(64)]) == [load] * 64
    client.close()


def open_send_close(loop, connect, load, count):
    for _ in range(count):
        client = connect()
        assert (yield client.send(load)) == load
        client.close()


def open_anew_send_close(loop, connect, load, count):
    """Give each client other options, so that none can reuse the previous one's connection."""
    idle = itertools.count(300)
    return open_send_close(loop, lambda: connect(tcp_keepalive_idle=next(idle)), load, count)


def awaiting(steps):
    """Run the steps as Salt's channels would: in one coroutine, with no task for each request."""

    async def run(loop, *arguments):
        generator, result = steps(loop, *arguments), None
        while True:
            try:
                step = generator.send(result)
            except StopIteration:
                return
            result = await (loop.gen.multi(step) if isinstance(step, list) else step)

    return run


#: Each row: its name, its steps, the bytes in a load, the requests in a round, and the target
#: ratio.
WORK = [
    ("Client round trip, 200 B", one_by_one, 200, 1000, 2),
    ("The same, 64 at once", many_at_once, 200, 1024, 2.5),
    ("Client round trip, 1 MB", one_by_one, 1_000_000, 60, 2),
    ("Open a client, send, close", open_send_close, 200, 150, 4),
    ("The same, with no connection to reuse", open_anew_send_close, 200, 150, None),
]


def cost(uri, hotpath, steps, load, count):
    """Return the seconds of CPU for each request."""
    with Loop() as loop:
        connect = functools.partial(loop.client, uri, hotpath=hotpath)
        start = time.process_time()
        loop.run(awaiting(steps), loop, connect, load, count)
        return (time.process_time() - start) / count


def pyzmq_cost(uri, load, count):
    """Return the same for a blocking pyzmq socket, which has no event loop and no timeouts."""
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.connect(uri)
        start = time.process_time()
        for _ in range(count):
            socket.send(salt.payload.dumps(load))
            assert salt.payload.loads(socket.recv()) == load
        return (time.process_time() - start) / count


def measure(uri):
    table = Table("The request client, in CPU time", {work: target for work, *_, target in WORK})
    for work, steps, size, count, _ in WORK * ROUNDS:
        load = {"enc": "aes", "load": "x" * size}
        for side in SIDES:
            table.record(work, side, cost(uri, side == OURS, steps, load, count))
        if steps in (one_by_one, many_at_once):
            table.record(work, "blocking pyzmq", pyzmq_cost(uri, load, count))
    return table


def main():
    with subprocess.Popen([sys.executable, "-c", ECHO], stdout=subprocess.PIPE) as echo:
        try:
            measure(f"tcp://127.0.0.1:{int(echo.stdout.readline())}").print()
        finally:
            echo.kill()


if __name__ == "__main__":
    main()
