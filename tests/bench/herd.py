"""A thundering herd: many minions sign in and request their pillars at the same time.

The master is real and the minions are simulated. As in Salt, a minion tries each request three
times, and then makes a new request. For the options: ``python -m tests.bench.herd --help``.
"""

import argparse
import asyncio
import math
import resource
import time
from dataclasses import dataclass

import salt.payload
import zmq
import zmq.asyncio

from tests.support.daemons import scratch_folder
from tests.support.fleet import Fleet, Member, PillarMaster, receive, stuck_workers

TRIES = 3


@dataclass(frozen=True)
class Herd:
    """The parameters of a run. `main` has the help for each."""

    minions: int = 80
    workers: int = 5
    pillar: float = 1
    timeout: float = 4
    give_up: float = 50
    stay_connected: bool = False
    signed_in: bool = False

    @property
    def ideal(self):
        """The seconds that rendering each pillar once would take."""
        return self.minions * self.pillar / self.workers


@dataclass(frozen=True)
class Outcome:
    herd: Herd
    #: The seconds after which each minion had its pillar.
    served_at: list
    renders: int

    @property
    def times_ideal(self):
        is_done = len(self.served_at) == self.herd.minions
        return self.served_at[-1] / self.herd.ideal if is_done else math.inf

    def __str__(self):
        served = f"{len(self.served_at):,} in {self.herd.give_up:g} s"
        if self.times_ideal < math.inf:
            served = f"All in {self.served_at[-1]:.0f} s, {self.times_ideal:.2f} times the ideal"
        return f"{served}; {1 - len(self.served_at) / max(self.renders, 1):.0%} of renders wasted"


class Channel:
    """A REQ socket that handles a timeout as Salt does: it reconnects or, like 3006.6, waits on."""

    def __init__(self, fleet, stays_connected):
        self._context = zmq.asyncio.Context.shadow(fleet.context.underlying)
        self._uri = fleet.uri
        self._stays_connected = stays_connected
        self._socket = None
        self._lock = asyncio.Lock()
        self._tries = []

    async def ask(self, request, timeout):
        """Return the reply, or None once every try has timed out."""
        try:
            for _ in range(TRIES):
                self._tries.append(asyncio.ensure_future(self._exchange(request)))
                done, _ = await asyncio.wait(self._tries[-1:], timeout=timeout)
                if done:
                    return salt.payload.loads(done.pop().result())
                if not self._stays_connected:
                    self._close()
            return None
        finally:
            self._close()

    async def _exchange(self, request):
        async with self._lock:
            if self._socket is None:
                self._socket = self._context.socket(zmq.REQ)
                self._socket.connect(self._uri)
            await self._socket.send(request)
            return await self._socket.recv()

    def _close(self):
        while self._tries:
            self._tries.pop().cancel()
        if self._socket is not None:
            self._socket.close(linger=0)
            self._socket = None


async def run_herd(fleet, herd):
    """Start all minions at once, and return the seconds after which each had its pillar."""
    members = [Member(fleet, f"minion-{number}") for number in range(herd.minions)]
    served = []

    async def sign_in(member):
        channel, reply = Channel(fleet, herd.stay_connected), None
        while reply is None:
            reply = await channel.ask(member.sign_in_request(), herd.timeout)
        member.accept(reply)

    async def start_up(member):
        if not herd.signed_in:
            await sign_in(member)
        channel, reply = Channel(fleet, herd.stay_connected), None
        while reply is None:
            request = member.pillar_request(name="herd", seconds=herd.pillar)
            reply = await channel.ask(request, herd.timeout)
        assert member.read_pillar(reply)["for"] == member.id
        served.append(round(time.monotonic() - start, 2))

    if herd.signed_in:
        await asyncio.gather(*map(sign_in, members))
    start = time.monotonic()
    tasks = [asyncio.ensure_future(start_up(member)) for member in members]
    done, _ = await asyncio.wait(tasks, timeout=herd.give_up)
    for task in done:
        task.result()
    return served


def measure(herd, *, hotpath):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with (
        scratch_folder() as folder,
        PillarMaster(folder / "master", worker_threads=herd.workers, hotpath=hotpath) as master,
        Fleet(folder / "fleet", master) as fleet,
    ):
        # Warm up the workers, whose first pillar loads modules. Stock may give two requests to one
        # worker, so there we cannot wait until each worker holds one.
        warm_up_minion = fleet.sign_in("scout")
        if hotpath:
            with stuck_workers(master, warm_up_minion, herd.workers) as (sockets, _):
                pass
        else:
            sockets = [fleet.send(warm_up_minion.pillar_request()) for _ in range(2 * herd.workers)]
        list(map(receive, sockets))
        served_at = asyncio.run(run_herd(fleet, herd))
        return Outcome(herd, served_at, len(master.renders("herd")))


def main():
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("--minions", type=int)
    add("--workers", type=int)
    add("--pillar", type=float, help="seconds that each pillar sleeps")
    add("--timeout", type=float, help="seconds that a minion waits for each try")
    add("--give-up", type=float, help="seconds after which the run ends")
    add("--stay-connected", action="store_true", help="time out as 3006.6 minions do")
    add("--signed-in", action="store_true", help="sign in before the clock starts")
    add("--stock", action="store_true", help="leave hotpath off")
    options = vars(parser.parse_args())
    is_stock = options.pop("stock", False)
    herd = Herd(**options)
    print(herd, measure(herd, hotpath=not is_stock), sep="\n")


if __name__ == "__main__":
    main()
