"""Compares the cost of a cheap signed-in request with stock's: ``python -m tests.bench.broker``.

Each side has a real master, and a client process that sends through Salt's own channels. The
master's time is the CPU time of all its processes.
"""

import contextlib
import statistics
import subprocess
import sys
import time

import salt.channel.client
import salt.config
import salt.loader
import zmq

from tests.bench.table import OURS, SIDES, Table
from tests.support.daemons import Minion, scratch_folder
from tests.support.fleet import PROBE_HASH, Fleet, PillarMaster, receive
from tests.support.requests import Loop

ROUNDS = 7
REQUESTS = 500
SLOW_PILLAR_SECONDS = 1

BLOCKING = "A cheap signed-in request: minion, blocking channel"
ON_A_LOOP = "A cheap signed-in request: minion, channel on its event loop"
MASTER = "A cheap signed-in request: master"
LATENCY = "Its p99 while two of five workers are in slow pillars (wall)"


def run_client(config_file):
    """The client process. For each channel named on stdin, print the CPU time of one request."""
    opts = salt.config.minion_config(config_file)
    opts["master_uri"] = f"tcp://{opts['master']}:{opts['master_port']}"
    salt.loader.utils(opts)  # Salt imports its extensions when it builds a loader.

    def load():
        return {"cmd": "_file_hash", "path": "probe", "saltenv": "base"}

    def ask_blocking():
        for _ in range(REQUESTS):
            assert blocking.send(load()) == PROBE_HASH

    async def ask_on_the_loop():
        for _ in range(REQUESTS):
            assert await on_the_loop.send(load()) == PROBE_HASH

    loop = Loop()
    blocking = salt.channel.client.ReqChannel.factory(opts)
    on_the_loop = salt.channel.client.AsyncReqChannel.factory(opts, io_loop=loop.io_loop)
    assert ("hotpath" in type(on_the_loop.transport).__module__) == opts["hotpath"]
    senders = {BLOCKING: ask_blocking, ON_A_LOOP: lambda: loop.run(ask_on_the_loop)}
    for line in sys.stdin:
        start = time.process_time()
        senders[line.strip()]()
        print((time.process_time() - start) / REQUESTS, flush=True)


@contextlib.contextmanager
def minion_process(folder, master, hotpath):
    minion = Minion(folder, master, hotpath=hotpath)
    (folder / "pki").mkdir()
    command = [sys.executable, "-m", __spec__.name, minion.conf / "minion"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def cost(work):
            print(work, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        try:
            cost(BLOCKING)  # The first request signs in.
            cost(ON_A_LOOP)
            yield cost
        finally:
            process.kill()


def cpu_seconds(master):
    return sum(sum(process.cpu_times()[:2]) for process in master.processes())


def latencies_beside_slow_pillars(member):
    socket = member.fleet.connect(zmq.REQ)
    requests = [member.pillar_request(seconds=SLOW_PILLAR_SECONDS) for _ in range(2)]
    slow = [member.fleet.send(request) for request in requests]
    for _ in range(30):
        request, start = member.cheap_request(), time.monotonic()
        socket.send(request)
        reply = receive(socket)
        yield time.monotonic() - start
        assert member.read(reply) == PROBE_HASH
    assert [member.read_pillar(receive(pending)) for pending in slow] == [{"for": member.id}] * 2


def p99_beside_slow_pillars(member):
    times = [took for _ in range(3) for took in latencies_beside_slow_pillars(member)]
    return statistics.quantiles(times, n=100, method="inclusive")[-1]


def main():
    targets = {BLOCKING: 1.5, ON_A_LOOP: 1.5, MASTER: 1.5, LATENCY: None}
    table = Table("Requests to a real master, in CPU time", targets)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        folder, masters, minions, members = enter(scratch_folder()), {}, {}, {}
        for side in SIDES:
            master = PillarMaster(folder / side, worker_threads=5, hotpath=side == OURS)
            masters[side] = enter(master)
            minions[side] = enter(minion_process(folder / f"{side}-minion", master, side == OURS))
            members[side] = enter(Fleet(folder / f"{side}-fleet", master)).sign_in("web")
        for side in SIDES * ROUNDS:
            before = cpu_seconds(masters[side])
            for work in (BLOCKING, ON_A_LOOP):
                table.record(work, side, minions[side](work))
            table.record(MASTER, side, (cpu_seconds(masters[side]) - before) / (2 * REQUESTS))
        for side in SIDES * 3:
            table.record(LATENCY, side, p99_beside_slow_pillars(members[side]))
    table.print()


if __name__ == "__main__":
    if sys.argv[1:]:
        run_client(sys.argv[1])
    else:
        main()
