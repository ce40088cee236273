"""A simulated minion on a healthy link, whose requests must be served during a fault."""

import contextlib

from tests.soak.site import GITFS
from tests.support.fleet import Fleet


class Probe:
    def __init__(self, site, fleet, fault):
        self._journal, self._fault = site.journal, fault
        self._fleet, self._minion = fleet, fleet.sign_in("probe")

    def check(self):
        """Request a file of each gitfs remote and a pillar, and record which were served."""
        for name in GITFS:
            self.record(f"{name}.txt", _succeeds(self._has_file, name))
        self.record("a pillar", _succeeds(self._has_pillar))

    def record(self, what, is_served):
        self._journal.write("probe", fault=self._fault, what=what, is_served=is_served)

    def _has_file(self, name):
        request = self._minion.request("_serve_file", path=f"{name}.txt", saltenv="base", loc=0)
        return self._minion.read(self._fleet.ask(request))["data"].startswith(f"{name}@")

    def _has_pillar(self):
        """Return whether the master compiled a pillar for the probe.

        The reply is ignored, because on a full disk Salt fails after the compile.
        `verdicts.pillars` checks the content from the journal.
        """
        earlier_count = len(self._journal["pillar"])
        self._fleet.ask(self._minion.pillar_request())
        return any(
            pillar.minion == self._minion.id for pillar in self._journal["pillar"][earlier_count:]
        )


def _succeeds(ask, *arguments):
    """Return False if `ask` raises, as it does on a timeout or on Salt's error reply."""
    with contextlib.suppress(Exception):
        return ask(*arguments)
    return False


def fleet_of(site):
    return Fleet(site.master.root.with_name("fleet"), site.master)
