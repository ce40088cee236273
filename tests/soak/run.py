"""The sequence of one run: start the site, inject faults under load, and check the recovery."""

import contextlib
import random
import time

from tests.soak import faults, gauges, verdicts, workloads
from tests.soak.site import RECOVERY_TIMEOUT
from tests.support.daemons import is_alive
from tests.support.waiting import wait_for

_PROGRESS_INTERVAL = 30


class Run:
    def __init__(self, site, seed, seconds, progress):
        self._site, self._seed, self._seconds, self._progress = site, seed, seconds, progress
        self._journal = site.journal
        self._churns = {minion: workloads.Churn(site, minion) for minion in site.minions}

    def play(self):
        """Run the soak. Everything that the verdicts need ends up in the journal."""
        self._progress("starting a master and its minions")
        self._site.start()
        with workloads.Background() as sampling:
            try:
                self._check_recovery()
                sampling.run(gauges.sample_forever(self._site))
                with workloads.Background() as work:
                    workloads.start(self._site, self._churns, self._seed, work)
                    self._inject_faults(work)
                self._check_recovery()
                self._let_resources_settle()
            except TimeoutError as error:
                self._journal.write("trouble", what=str(error))
        survivors = [process for daemon in self._site.daemons for process in daemon.processes()]
        self._journal.write(
            "survivors", pids=[process.pid for process in survivors if is_alive(process)]
        )

    def _inject_faults(self, work):
        began = self._last_progress_at = time.monotonic()
        for number, fault in enumerate(faults.plan(random.Random(self._seed), self._seconds)):
            # A machine that is behind schedule skips optional faults, to finish on time.
            if (
                not fault.is_required
                and time.monotonic() > began + fault.due + 2 * faults.MEAN_INTERVAL
            ):
                continue
            self._idle_until(began + fault.due, work)
            if fault.kind is faults.restart_master:
                # Check first, because the restart would hide a hang that an earlier fault caused.
                self._check_recovery()
            self._progress(
                faults.inject(self._site, fault, random.Random(f"{self._seed} {number}"))
            )
        self._idle_until(began + self._seconds, work)

    def _idle_until(self, deadline, work):
        while True:
            work.check()
            if time.monotonic() > self._last_progress_at + _PROGRESS_INTERVAL:
                self._last_progress_at = time.monotonic()
                kinds = ("change", "event", "push", "pillar", "job")
                self._progress(", ".join(f"{kind} {len(self._journal[kind]):,}" for kind in kinds))
            if time.monotonic() >= deadline:
                return
            time.sleep(0.25)

    def _check_recovery(self):
        """Wait until each minion has applied new pushes and delivered a new file change."""
        site = self._site
        self._progress("checking that everything is served")
        for name in site.remotes:
            workloads.push(site, name)
        versions = {name: remote.version for name, remote in site.remotes.items()}
        new_changes = {minion: churn.touch() for minion, churn in self._churns.items()}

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
            # The change can be dropped in an overflow, but the rescan after it reports it.
            return all(
                churn.have_arrived([new_changes[minion]]) for minion, churn in self._churns.items()
            )

        # The master needs this long to fetch the pushes. An earlier highstate would be wasted.
        time.sleep(4)
        wait_for(
            have_all_applied, "every minion to apply the last pushes", RECOVERY_TIMEOUT, interval=3
        )
        wait_for(have_all_arrived, "a new change of every minion", RECOVERY_TIMEOUT, interval=0.5)

    def _let_resources_settle(self):
        """Give the idle processes time to release what they needed under load. A leak remains."""
        with contextlib.suppress(TimeoutError):
            wait_for(
                lambda: not verdicts.resources(self._journal).failures, "resources to settle", 20, 2
            )
