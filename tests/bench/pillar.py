"""What a pillar costs a real master, with every part on and with none.

``python -m tests.bench.pillar [SCALE]`` multiplies the number of SLS files. Each request is another
minion's, and both masters must give the same answers.
"""

import contextlib
import itertools
import sys

import salt.version

from tests.bench import cpu
from tests.bench.table import OURS, SIDES, Table
from tests.support import pillar_site
from tests.support.daemons import Master, scratch_folder
from tests.support.fleet import Fleet
from tests.support.waiting import wait_for

SLS_FILES = 30
ROUNDS = 3
#: The number of git remotes and the target, by row.
SOURCES = {
    "From `pillar_roots`": (0, 3),
    "From one git remote": (1, 3),
    "From 5 git remotes": (5, 4),
}


class Site:
    """A running master, and simulated minions that ask it for their pillars."""

    def __init__(self, master, fleet):
        self.master, self.fleet = master, fleet
        self._numbers = itertools.count()

    def new_minions(self, count):
        """Sign in, and return each minion with its grains."""
        numbers = itertools.islice(self._numbers, count)
        return [(self.fleet.sign_in(f"web{n}"), pillar_site.grains(f"web{n}", n)) for n in numbers]

    def pillars(self, minions):
        replies = [self.fleet.ask(minion.pillar_request(**grains)) for minion, grains in minions]
        return [minion.read_pillar(reply) for (minion, _), reply in zip(minions, replies)]

    def timed_pillars(self, count):
        """Return the master's CPU seconds for the pillars of `count` new minions, and those."""
        minions, pillars = self.new_minions(count), []
        return cpu.seconds(self.master, lambda: pillars.extend(self.pillars(minions))), pillars

    def warm_up(self, sls_files, compiles):
        """Wait for the git remotes, and let the workers load what they need."""
        scout = self.new_minions(1)
        wait_for(lambda: len(self.pillars(scout)[0]) > sls_files, "a whole pillar", timeout=120)
        self.pillars(scout * compiles)


@contextlib.contextmanager
def site(folder, side, **config):
    with (
        Master(folder / side, hotpath=side == OURS, **config) as master,
        Fleet(folder / f"{side}-fleet", master) as fleet,
    ):
        yield Site(master, fleet)


def measure(table, row, sls_files, remotes, minions):
    with scratch_folder() as folder, contextlib.ExitStack() as stack:
        config = {"worker_threads": 1, **pillar_site.config(folder / "site", sls_files, remotes)}
        sites = {side: stack.enter_context(site(folder, side, **config)) for side in SIDES}
        for running in sites.values():
            running.warm_up(sls_files, compiles=1)
        for _ in range(ROUNDS):
            answers = []
            for side, running in sites.items():
                seconds, pillars = running.timed_pillars(minions)
                answers.append(pillars)
                table.record(row, side, seconds / minions)
            assert repr(answers[0]) == repr(answers[1])
            assert not any("_errors" in pillar for pillar in answers[0])


def main(scale=1):
    sls_files = SLS_FILES * scale
    title = f"A pillar of {sls_files} SLS on Salt {salt.version.__version__}: the master's CPU"
    table = Table(title, {row: target for row, (_, target) in SOURCES.items()})
    for row, (remotes, _) in SOURCES.items():
        measure(table, row, sls_files, remotes, minions=max(1, 5 // scale))
    table.print()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
