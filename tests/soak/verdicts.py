"""Judges a run from its journal alone."""

import collections
import math
import statistics
from typing import NamedTuple

from tests.soak.faults import KINDS
from tests.soak.site import PILLAR_PARTS, PILLARS
from tests.soak.workloads import HIGHSTATE


class Verdict(NamedTuple):
    claim: str
    #: Rows for the table of figures.
    figures: dict
    #: The claim holds if there are none.
    failures: list


def judge(journal):
    return [it(journal) for it in (faults, changes, pillars, probes, pushes, daemons, resources)]


def faults(journal):
    counts = collections.Counter(it.kind for it in journal["fault"])
    names = [kind.__name__ for kind in KINDS]
    shown = ", ".join(f"{name.replace('_', ' ')} {counts[name]}" for name in names)
    missing = [f"no {name}" for name in names if not counts[name]]
    swaps = len(journal["swap"])
    missing += [] if swaps else ["no directory swap"]
    figures = {"Faults": shown, "Rounds of directory swaps": f"{swaps:,}"}
    return Verdict("Every kind of fault struck", figures, missing)


def changes(journal):
    fates, failures, delays = collections.Counter(), [], []
    for minion in sorted({it.minion for it in journal["change"]}):
        ledger = _Ledger(journal, minion)
        for change, made in ledger.made.items():
            fates[fate := ledger.fate(change)] += 1
            if fate in ("lost", "repeated"):
                failures.append(f"{fate}: {change}")
            delays += [at - made for at in ledger.arrivals[change][:1]]
    figures = {
        "File changes": f"{sum(fates.values()):,}",
        "Arrived once": f"{fates['arrived']:,}",
        "Covered by an overflow event": f"{fates['covered']:,}",
        "In flight during a fault: lost; repeated": (
            f"{fates['lost in flight']:,}; {fates['repeated in flight']:,}"
        ),
        "Otherwise: lost; repeated": f"{fates['lost']:,}; {fates['repeated']:,}",
        "A change's delay: median; longest": _spread(delays),
    }
    return Verdict("Every file change arrived", figures, failures if fates else ["none was made"])


#: A batch with fewer of our events than this has room left, however small its allowance.
_FULL_BATCH = 64


class _Overflow(NamedTuple):
    #: When the last change that arrived before its event was made.
    began: float
    arrived: float
    mended: float


class _Ledger:
    """What became of one minion's changes."""

    def __init__(self, journal, minion):
        def own(kind):
            return [it for it in journal[kind] if it.minion == minion]

        self.made = {it.change: it.at for it in own("change")}
        self._departures = [it.at for it in own("batch")]
        #: When each change first left, which also names its batch.
        self._batch = {change: it.at for it in reversed(own("batch")) for change in it.changes}
        self.arrivals = collections.defaultdict(list)
        for event in own("event"):
            self.arrivals[event.change].append(event.at)
        self._overflows = list(self._spans_of_overflows(own("event"), own("batch")))
        self._faults = [it for it in journal["fault"] if minion in it.cut_off]
        #: The one batch that each fault excuses, by the time at which the fault began.
        self._excused = {}

    def _spans_of_overflows(self, events, batches):
        latest = -math.inf
        for event in events:
            if event.change.startswith("IN_Q_OVERFLOW"):
                # The search waits for room, so it has surely reported only once the backlog has
                # been emptied twice.
                emptied = [it.at for it in batches if it.at > event.at and self._empties(it)]
                yield _Overflow(latest, event.at, emptied[1] if emptied[1:] else math.inf)
            latest = self.made.get(event.change, latest)

    def _empties(self, batch):
        is_new = self._batch[batch.changes[0]] == batch.at
        return is_new and len(batch.changes) < _FULL_BATCH

    def fate(self, change):
        arrivals = self.arrivals[change]
        if len(arrivals) == 1:
            return "arrived"
        mishap = "repeated" if arrivals else "lost"
        batch = self._batch.get(change)
        for fault in self._faults if batch is not None else ():
            is_hit = self._was_hit(batch, fault, arrivals)
            if is_hit and self._excused.setdefault(fault.began, batch) == batch:
                return f"{mishap} in flight"
        return "covered" if self._is_covered(self.made[change], batch, arrivals) else mishap

    def _is_covered(self, made, batch, arrivals):
        overflows = [it for it in self._overflows if made <= it.mended]
        if arrivals:
            # The search goes by the times of files, and errs towards reporting.
            return any(it.arrived <= arrivals[-1] for it in overflows)
        # An overflow drops only what has not left.
        return batch is None and any(it.began <= made for it in overflows)

    def _was_hit(self, batch, fault, arrivals):
        if arrivals:
            return batch <= fault.at and fault.began <= arrivals[-1]
        # What leaves once the master is away must be sent again.
        return batch == max((at for at in self._departures if at <= fault.began), default=None)


def pillars(journal):
    compiled = journal["pillar"]
    failures = [
        f"{it.minion} got {name} from the pushes {found}"
        for it in compiled
        for name in PILLARS
        if len(found := it.versions.get(name, [])) != PILLAR_PARTS or len(set(found)) != 1
    ]
    figures = {"Pillars: compiled; mixed or incomplete": f"{len(compiled):,}; {len(failures)}"}
    claim = "Every pillar came from a single commit"
    return Verdict(claim, figures, failures if compiled else ["none was compiled"])


def probes(journal):
    made = journal["probe"]
    failures = [f"{it.what} was not served beside {it.fault}" for it in made if not it.is_served]
    figures = {
        "Requests beside slow links or a full disk; failed": f"{len(made):,}; {len(failures)}"
    }
    claim = "Slow links and a full disk cost others nothing"
    return Verdict(claim, figures, failures if made else ["nothing was asked for"])


def has_shown(job, repository, version):
    """Whether `job` shows that push, or a later one."""
    return max(job.versions.get(repository, [-1])) >= version


def pushes(journal):
    jobs, made = journal["job"], journal["push"]
    latest = {it.repository: it.version for it in made}
    highstates = [it for it in jobs if it.function == HIGHSTATE and not it.failure]
    failures = [
        f"no highstate of {minion} showed {repository}@{version}"
        for minion in sorted({it.minion for it in journal["change"]})
        for repository, version in latest.items()
        if not any(it.minion == minion and has_shown(it, repository, version) for it in highstates)
    ]
    figures = {
        "Pushes": f"{len(made):,}",
        "Jobs: answered; highstates; failed": (
            f"{len(jobs):,}; {len(highstates):,}; {sum(bool(it.failure) for it in jobs):,}"
        ),
    }
    return Verdict("Every push was served", figures, failures if made else ["none was made"])


def daemons(journal):
    failures = [it.what for it in journal["trouble"]]
    ended = {pid for fault in journal["fault"] for pid in fault.ended}
    samples = journal["sample"]
    last = {it.pid: it for it in samples}
    alive = {pid for it in journal["survivors"] for pid in it.pids}
    failures += [
        f"the {it.name} {pid} died by itself"
        for pid, it in last.items()
        if pid not in ended | alive
    ]
    return Verdict("No daemon needed help", {"Daemons that needed help": len(failures)}, failures)


class Tolerance(NamedTuple):
    """How far a gauge may rise."""

    #: In the whole life of a young process, which still loads modules and opens connections.
    young: float
    #: In the whole life of an older one.
    total: float
    #: In each of an older one's last two quarters.
    step: float


_TOLERANCES = {
    "MiB of memory": Tolerance(young=48, total=24, step=1),
    # A worker opens some for each kind of request that it first meets, about 40 in all.
    "descriptors": Tolerance(young=64, total=32, step=1),
    # Shown, but not ours to judge: stock's rise just the same.
    "pipes that Salt keeps": Tolerance(math.inf, math.inf, math.inf),
    "inotify handles": Tolerance(young=0, total=0, step=0),
    "threads": Tolerance(young=6, total=4, step=0),
    "processes": Tolerance(young=6, total=4, step=0),
}
_YOUNG_SECONDS = 600
_FEWEST_SAMPLES = 10


def _quarters(values):
    """Leave out the first fifth, as warm-up."""
    values = values[len(values) // 5 :]
    cuts = [len(values) * quarter // 4 for quarter in range(5)]
    return [values[start:end] for start, end in zip(cuts, cuts[1:])]


def _rise(earlier, later):
    """Work adds to a gauge, and a fault takes from it, for a while. A leak lifts even its floor."""
    return min(later) - statistics.median(earlier)


def _is_growing(quarters, tolerance, is_young):
    first, second, third, last = quarters
    if is_young:
        return _rise(first, last) > tolerance.young
    is_steady = min(_rise(second, third), _rise(third, last)) > tolerance.step
    return is_steady or _rise(first, last) > tolerance.total


def resources(journal):
    lives = collections.defaultdict(list)
    for sample in journal["sample"]:
        lives[sample.name, sample.pid].append(sample)
    lives = {key: life for key, life in lives.items() if len(life) >= _FEWEST_SAMPLES}
    failures, rises = [], collections.defaultdict(list)
    for (name, pid), life in lives.items():
        is_young = life[-1].at - life[0].at < _YOUNG_SECONDS
        for gauge in life[0].gauges:
            quarters = _quarters([it.gauges[gauge] for it in life])
            rises[gauge].append((not is_young, _rise(quarters[0], quarters[-1]), name))
            if _is_growing(quarters, _TOLERANCES[gauge], is_young):
                shown = ", ".join(f"{min(it):.0f}" for it in quarters)
                failures.append(f"the {name} {pid} grew, in {gauge}: {shown}")
    figures = {}
    for gauge in _TOLERANCES:
        _, rise, name = max(rises[gauge], default=(False, 0, None))
        figures[f"Largest rise in {gauge}"] = f"{round(rise, 1):g} ({name})" if rise > 0 else 0
    claim = "Memory, descriptors and threads are flat"
    return Verdict(claim, figures, failures if lives else ["nothing was measured"])


def _spread(seconds):
    return f"{statistics.median(seconds):.1f} s; {max(seconds):.0f} s" if seconds else ""
