"""The soak's pass criteria. Each function checks one claim, from the journal alone."""

import collections
import math
import statistics
from typing import NamedTuple

from tests.soak.faults import KINDS
from tests.soak.site import PILLAR_FILES, PILLARS
from tests.soak.workloads import HIGHSTATE


class Verdict(NamedTuple):
    claim: str
    #: The rows that this check adds to the table of figures.
    figures: dict
    #: What contradicts the claim. The check passes if this is empty.
    failures: list


def judge(journal):
    checks = (faults, changes, pillars, probes, pushes, daemons, resources)
    return [check(journal) for check in checks]


def faults(journal):
    counts = collections.Counter(fault.kind for fault in journal["fault"])
    names = [kind.__name__ for kind in KINDS]
    shown = ", ".join(f"{name.replace('_', ' ')} {counts[name]}" for name in names)
    missing = [f"no {name}" for name in names if not counts[name]]
    swaps = len(journal["swap"])
    missing += [] if swaps else ["no directory swap"]
    figures = {"Faults": shown, "Rounds of directory swaps": f"{swaps:,}"}
    return Verdict("Every kind of fault struck", figures, missing)


def changes(journal):
    outcomes, failures, delays = collections.Counter(), [], []
    for minion in sorted({change.minion for change in journal["change"]}):
        tracked = _MinionChanges(journal, minion)
        for change, made in tracked.made.items():
            outcomes[outcome := tracked.outcome(change)] += 1
            if outcome in ("lost", "repeated"):
                failures.append(f"{outcome}: {change}")
            delays += [at - made for at in tracked.arrivals[change][:1]]
    figures = {
        "File changes": f"{sum(outcomes.values()):,}",
        "Arrived once": f"{outcomes['arrived']:,}",
        "Covered by an overflow event": f"{outcomes['covered']:,}",
        "In flight during a fault: lost; repeated": (
            f"{outcomes['lost in flight']:,}; {outcomes['repeated in flight']:,}"
        ),
        "Otherwise: lost; repeated": f"{outcomes['lost']:,}; {outcomes['repeated']:,}",
        "A change's delay: median; longest": _median_and_max(delays),
    }
    claim = "Every file change arrived"
    return Verdict(claim, figures, failures if outcomes else ["none was made"])


#: A batch of fewer events than this is not full, even at the smallest batch size.
_FULL_BATCH = 64
#: A minion that resumes runs its overdue timers together: it may send a batch, and then reconnect.
_RECONNECT_SECONDS = 1


class _Overflow(NamedTuple):
    """The period in which one ``IN_Q_OVERFLOW`` event accounts for missing or repeated changes."""

    #: When the last change was made that arrived before the overflow event.
    began: float
    #: When the overflow event arrived.
    arrived: float
    #: When the rescan after the overflow had certainly reported what it found.
    rescanned: float


class _MinionChanges:
    """Matches the file changes on one minion with the events that reached the master."""

    def __init__(self, journal, minion):
        def records_of(kind):
            return [record for record in journal[kind] if record.minion == minion]

        self.made = {change.change: change.at for change in records_of("change")}
        self._send_times = [batch.at for batch in records_of("batch")]
        #: When each change was first sent. That time also identifies its batch.
        self._first_sent_at = {
            change: batch.at for batch in reversed(records_of("batch")) for change in batch.changes
        }
        self.arrivals = collections.defaultdict(list)
        for event in records_of("event"):
            self.arrivals[event.change].append(event.at)
        self._overflows = list(self._overflow_periods(records_of("event"), records_of("batch")))
        self._faults = [fault for fault in journal["fault"] if minion in fault.cut_off]
        #: The one batch that each fault excuses, keyed by the time at which the fault began.
        self._excused = {}

    def _overflow_periods(self, events, batches):
        latest = -math.inf
        for event in events:
            if event.change.startswith("IN_Q_OVERFLOW"):
                # The rescan waits for room in the backlog, so it has certainly finished only once
                # the backlog has been emptied twice.
                emptied = [
                    batch.at
                    for batch in batches
                    if batch.at > event.at and self._empties_backlog(batch)
                ]
                yield _Overflow(latest, event.at, emptied[1] if emptied[1:] else math.inf)
            latest = self.made.get(event.change, latest)

    def _empties_backlog(self, batch):
        is_new = self._first_sent_at[batch.changes[0]] == batch.at
        return is_new and len(batch.changes) < _FULL_BATCH

    def outcome(self, change):
        """Return "arrived", "covered", "lost" or "repeated", the last two perhaps "in flight"."""
        arrivals = self.arrivals[change]
        if len(arrivals) == 1:
            return "arrived"
        problem = "repeated" if arrivals else "lost"
        batch = self._first_sent_at.get(change)
        for fault in self._faults if batch is not None else ():
            was_in_flight = self._was_in_flight(batch, fault, arrivals)
            if was_in_flight and self._excused.setdefault(fault.began, batch) == batch:
                return f"{problem} in flight"
        return "covered" if self._is_covered(self.made[change], batch, arrivals) else problem

    def _is_covered(self, made, batch, arrivals):
        overflows = [overflow for overflow in self._overflows if made <= overflow.rescanned]
        if arrivals:
            # The rescan goes by the files' times, and reports a change again when in doubt.
            return any(overflow.arrived <= arrivals[-1] for overflow in overflows)
        # An overflow drops only changes that had not been sent.
        return batch is None and any(overflow.began <= made for overflow in overflows)

    def _was_in_flight(self, batch, fault, arrivals):
        """Return whether the batch with the send time `batch` was in flight during `fault`."""
        if arrivals:
            return batch <= fault.at + _RECONNECT_SECONDS and fault.began <= arrivals[-1]
        # Only the last batch before the fault may be lost. Later ones must be sent again.
        return batch == max((at for at in self._send_times if at <= fault.began), default=None)


def pillars(journal):
    compiled = journal["pillar"]
    failures = [
        f"{pillar.minion} got {name} from the pushes {found}"
        for pillar in compiled
        for name in PILLARS
        if len(found := pillar.versions.get(name, [])) != PILLAR_FILES or len(set(found)) != 1
    ]
    figures = {"Pillars: compiled; mixed or incomplete": f"{len(compiled):,}; {len(failures)}"}
    claim = "Every pillar came from a single commit"
    return Verdict(claim, figures, failures if compiled else ["none was compiled"])


def probes(journal):
    made = journal["probe"]
    failures = [
        f"{probe.what} was not served beside {probe.fault}" for probe in made if not probe.is_served
    ]
    figures = {
        "Requests beside slow links or a full disk; failed": f"{len(made):,}; {len(failures)}"
    }
    claim = "Slow links and a full disk cost others nothing"
    return Verdict(claim, figures, failures if made else ["nothing was asked for"])


def has_shown(job, repository, version):
    """Return whether the job's return shows that push, or a later one."""
    return max(job.versions.get(repository, [-1])) >= version


def pushes(journal):
    jobs, made = journal["job"], journal["push"]
    latest = {push.repository: push.version for push in made}
    highstates = [job for job in jobs if job.function == HIGHSTATE and not job.failure]
    failures = [
        f"no highstate of {minion} showed {repository}@{version}"
        for minion in sorted({change.minion for change in journal["change"]})
        for repository, version in latest.items()
        if not any(
            job.minion == minion and has_shown(job, repository, version) for job in highstates
        )
    ]
    figures = {
        "Pushes": f"{len(made):,}",
        "Jobs: answered; highstates; failed": (
            f"{len(jobs):,}; {len(highstates):,}; {sum(bool(job.failure) for job in jobs):,}"
        ),
    }
    return Verdict("Every push was served", figures, failures if made else ["none was made"])


def daemons(journal):
    failures = [trouble.what for trouble in journal["trouble"]]
    ended = {pid for fault in journal["fault"] for pid in fault.ended}
    samples = journal["sample"]
    last = {sample.pid: sample for sample in samples}
    alive = {pid for record in journal["survivors"] for pid in record.pids}
    failures += [
        f"the {sample.name} {pid} died by itself"
        for pid, sample in last.items()
        if pid not in ended | alive
    ]
    return Verdict("No daemon needed help", {"Daemons that needed help": len(failures)}, failures)


class Tolerance(NamedTuple):
    """How far a gauge may rise before that counts as a leak."""

    #: Over the whole life of a short-lived process, which still loads modules and connects.
    short_lived: float
    #: Over the whole life of a long-lived process.
    total: float
    #: In each of a long-lived process's last two quarters.
    step: float


_TOLERANCES = {
    "MiB of memory": Tolerance(short_lived=48, total=24, step=1),
    # A worker opens descriptors when it first serves each kind of request, about 40 in all.
    "descriptors": Tolerance(short_lived=64, total=32, step=1),
    # Reported but not checked: the count rises in the same way on stock Salt.
    "pipes that Salt keeps": Tolerance(math.inf, math.inf, math.inf),
    "inotify handles": Tolerance(short_lived=0, total=0, step=0),
    "threads": Tolerance(short_lived=6, total=4, step=0),
    "processes": Tolerance(short_lived=6, total=4, step=0),
}
_LONG_LIVED_SECONDS = 600
_MIN_SAMPLES = 10


def _quarters(values):
    """Drop the first fifth of the samples as warm-up, and cut the rest into four equal runs."""
    values = values[len(values) // 5 :]
    cuts = [len(values) * quarter // 4 for quarter in range(5)]
    return [values[start:end] for start, end in zip(cuts, cuts[1:])]


def _rise(earlier, later):
    """Return the rise from the median of `earlier` to the minimum of `later`.

    Load raises a gauge and a fault lowers it, but only for a while. A leak raises its minimum.
    """
    return min(later) - statistics.median(earlier)


def _is_growing(quarters, tolerance, is_short_lived):
    first, second, third, last = quarters
    if is_short_lived:
        return _rise(first, last) > tolerance.short_lived
    is_steady = min(_rise(second, third), _rise(third, last)) > tolerance.step
    return is_steady or _rise(first, last) > tolerance.total


def resources(journal):
    by_process = collections.defaultdict(list)
    for sample in journal["sample"]:
        by_process[sample.name, sample.pid].append(sample)
    by_process = {
        key: samples for key, samples in by_process.items() if len(samples) >= _MIN_SAMPLES
    }
    failures, rises = [], collections.defaultdict(list)
    for (name, pid), samples in by_process.items():
        is_short_lived = samples[-1].at - samples[0].at < _LONG_LIVED_SECONDS
        for gauge in samples[0].gauges:
            quarters = _quarters([sample.gauges[gauge] for sample in samples])
            # In the figures, any long-lived process ranks above the short-lived ones.
            rises[gauge].append((not is_short_lived, _rise(quarters[0], quarters[-1]), name))
            if _is_growing(quarters, _TOLERANCES[gauge], is_short_lived):
                shown = ", ".join(f"{min(quarter):.0f}" for quarter in quarters)
                failures.append(f"the {name} {pid} grew, in {gauge}: {shown}")
    figures = {}
    for gauge in _TOLERANCES:
        _, rise, name = max(rises[gauge], default=(False, 0, None))
        figures[f"Largest rise in {gauge}"] = f"{round(rise, 1):g} ({name})" if rise > 0 else 0
    claim = "Memory, descriptors and threads are flat"
    return Verdict(claim, figures, failures if by_process else ["nothing was measured"])


def _median_and_max(seconds):
    return f"{statistics.median(seconds):.1f} s; {max(seconds):.0f} s" if seconds else ""
