"""One reply from the master is lost. Salt 3006.6's minion never returns a job again."""

import contextlib
import threading

import salt.client
import zmq

from tests.support.daemons import Master, Minion
from tests.support.waiting import wait_for

JOBS = 3
ANSWERED = f"Jobs answered after one lost reply (of {JOBS})"
GIVEN_UP = "Job returns that the minion gave up on"


def play(folder, hotpath, progress):
    progress("starting a master")
    with Master(folder / "master") as master:
        return lose_a_reply(master, folder, hotpath, progress)


def lose_a_reply(master, folder, hotpath, progress):
    """Run the scenario with a `master` that is already up."""
    with Relay(master) as relay, master.events() as events:
        minion = Minion(
            folder / "minion",
            master,
            id=f"unlucky-{hotpath}".lower(),
            hotpath=hotpath,
            master_port=relay.port,
            mine_enabled=False,
            return_retry_timer=2,
            return_retry_timer_max=3,
        )
        progress("starting a minion")
        with minion, salt.client.LocalClient(mopts=master.opts) as client:
            progress("dropping the master's reply to one job return")
            minion.ask("test.ping")
            wait_for(lambda: not relay.unanswered, "the minion to be quiet")
            relay.drop_next.set()
            client.cmd_async(minion.id, "test.ping")
            wait_for(lambda: not relay.drop_next.is_set(), "a reply to drop")

            progress(f"running {JOBS} more jobs")
            jobs = [client.cmd_async(minion.id, "test.echo", ["later job"]) for _ in range(JOBS)]

            def answered():
                return sum(bool(events.seen(f"salt/job/{job}/ret/")) for job in jobs)

            def given_up():
                lines = minion.log().splitlines()
                return sum("Timeout encountered" in line and "later job" in line for line in lines)

            # Not their sum: a slow master can still accept a return that the minion gave up on.
            wait_for(
                lambda: max(answered(), given_up()) >= JOBS, "the jobs to be answered or dropped"
            )
            return {ANSWERED: answered(), GIVEN_UP: given_up()}


class Relay:
    """A proxy in front of a master's request port that can drop one reply."""

    def __init__(self, master):
        self.drop_next = threading.Event()
        self.unanswered = set()
        self._master = f"tcp://{master.config['interface']}:{master.config['ret_port']}"
        self._context = zmq.Context()
        self._context.linger = 0
        self._front = self._context.socket(zmq.ROUTER)
        self.port = self._front.bind_to_random_port(f"tcp://{master.config['interface']}")
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._context.term()
        self._thread.join()

    def _run(self):
        poller = zmq.Poller()
        poller.register(self._front, zmq.POLLIN)
        senders = {}
        with contextlib.suppress(zmq.ContextTerminated):
            while True:
                for ready, _ in poller.poll():
                    if ready is self._front:
                        sender, *request = ready.recv_multipart()
                        back = self._context.socket(zmq.DEALER)
                        senders[back] = sender
                        self.unanswered.add(sender)
                        poller.register(back, zmq.POLLIN)
                        back.connect(self._master)
                        back.send_multipart(request)
                    else:
                        poller.unregister(ready)
                        with ready:
                            self._answer(senders.pop(ready), ready.recv_multipart())
        for socket in (self._front, *senders):
            socket.close()

    def _answer(self, sender, reply):
        if self.drop_next.is_set():
            self.drop_next.clear()
        else:
            self._front.send_multipart([sender, *reply])
        self.unanswered.discard(sender)
