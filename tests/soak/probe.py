"""A healthy minion without a daemon, which must be served during a fault."""

import contextlib

from tests.soak.site import GITFS
from tests.support.fleet import Fleet


class Probe:
    def __init__(self, site, fleet, fault):
        self._journal, self._fault = site.journal, fault
        self._fleet, self._minion = fleet, fleet.sign_in("probe")

    def check(self):
        """Ask for a pillar and for gitfs's files, and note what was not served."""
        for name in GITFS:
            self.note(f"{name}.txt", _succeeds(self._has_file, name))
        self.note("a pillar", _succeeds(self._has_pillar))

    def note(self, what, is_served):
        self._journal.write("probe", fault=self._fault, what=what, is_served=is_served)

    def _has_file(self, name):
        request = self._minion.request("_serve_file", path=f"{name}.txt", saltenv="base", loc=0)
        return self._minion.read(self._fleet.ask(request))["data"].startswith(f"{name}@")

    def _has_pillar(self):
        """The journal judges its content. On a full disk, Salt fails once it has compiled it."""
        known = len(self._journal["pillar"])
        self._fleet.ask(self._minion.pillar_request())
        return any(it.minion == self._minion.id for it in self._journal["pillar"][known:])


def _succeeds(ask, *arguments):
    """A timeout raises, and so does reading the reply with which Salt reports an error."""
    with contextlib.suppress(Exception):
        return ask(*arguments)
    return False


def fleet_of(site):
    return Fleet(site.master.root.with_name("fleet"), site.master)
