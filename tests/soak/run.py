"""The course of one run."""

import contextlib
import random
import time

from tests.soak import faults, gauges, verdicts, workloads
from tests.soak.site import PATIENCE
from tests.support.daemons import is_alive
from tests.support.waiting import wait_for

_PROGRESS_SECONDS = 30


class Run:
    def __init__(self, site, seed, seconds, say):
        self._site, self._seed, self._seconds, self._say = site, seed, seconds, say
        self._journal = site.journal
        self._churns = {minion: workloads.Churn(site, minion) for minion in site.minions}

    def play(self):
        """Leave in the journal all that the verdicts need."""
        self._say("starting a master and its minions")
        self._site.start()
        with workloads.Background() as sampling:
            try:
                self._prove_health()
                sampling.follow(gauges.pauses(self._site))
                with workloads.Background() as work:
                    workloads.start(self._site, self._churns, self._seed, work)
                    self._inject_faults(work)
                self._prove_health()
                self._rest()
            except TimeoutError as error:
                self._journal.write("trouble", what=str(error))
        survivors = [it for daemon in self._site.daemons for it in daemon.processes()]
        self._journal.write("survivors", pids=[it.pid for it in survivors if is_alive(it)])

    def _inject_faults(self, work):
        began = self._reported = time.monotonic()
        for number, fault in enumerate(faults.plan(random.Random(self._seed), self._seconds)):
            # A slow machine leaves some out, and so keeps to the time.
            if not fault.is_needed and time.monotonic() > began + fault.due + 2 * faults.SPACING:
                continue
            self._idle_until(began + fault.due, work)
            if fault.kind is faults.restart_master:
                # A restart would mend whatever the faults before it had wedged.
                self._prove_health()
            self._say(faults.inject(self._site, fault, random.Random(f"{self._seed} {number}")))
        self._idle_until(began + self._seconds, work)

    def _idle_until(self, moment, work):
        while True:
            work.check()
            if time.monotonic() > self._reported + _PROGRESS_SECONDS:
                self._reported = time.monotonic()
                kinds = ("change", "event", "push", "pillar", "job")
                self._say(", ".join(f"{it} {len(self._journal[it]):,}" for it in kinds))
            if time.monotonic() >= moment:
                return
            time.sleep(0.25)

    def _prove_health(self):
        """Wait until a new change of each minion has arrived, and each has applied new pushes."""
        site = self._site
        self._say("checking that everything is served")
        for name in site.remotes:
            workloads.push(site, name)
        versions = {name: remote.version for name, remote in site.remotes.items()}
        probes = {minion: churn.touch() for minion, churn in self._churns.items()}

        def has_applied(minion):
            return any(
                all(verdicts.has_shown(job, *pushed) for pushed in versions.items())
                for job in self._journal["job"]
                if (job.minion, job.function, job.failure) == (minion.id, workloads.HIGHSTATE, None)
            )

        def have_all_applied():
            behind = [minion for minion in site.minions if not has_applied(minion)]
            for minion in behind:
                if not workloads.is_busy(minion):
                    site.publish(minion, workloads.HIGHSTATE)
            return not behind

        def have_all_arrived():
            # A probe can fall into an overflow, but the search after that finds it.
            return all(churn.have_arrived([probes[it]]) for it, churn in self._churns.items())

        # No update is due sooner, so a highstate would be wasted.
        time.sleep(4)
        wait_for(have_all_applied, "every minion to apply the last pushes", PATIENCE, interval=3)
        wait_for(have_all_arrived, "a new change of every minion", PATIENCE, interval=0.5)

    def _rest(self):
        """With no work, whatever a process only borrowed goes back. A leak stays."""
        with contextlib.suppress(TimeoutError):
            wait_for(lambda: not verdicts.resources(self._journal).failures, "rest", 20, 2)
