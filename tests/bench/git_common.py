"""Shared by the git benchmarks: large repositories, and comparisons by side and by size."""

import statistics
import sys
from typing import NamedTuple

from tests.bench.table import OURS, SIDES, STOCK, Table, duration, figure
from tests.support.git import Repository
from tests.support.git_provider import plumb

PROVIDERS = {STOCK: "pygit2", OURS: "hotpath"}


class Sample(NamedTuple):
    work: str
    seconds: float
    #: The process's peak resident memory, in bytes.
    peak: int


def progress(text):
    print(text, file=sys.stderr, flush=True)


def packed_repository(path, files, branches=()):
    """Return a repository with one commit of ``{name: text}``, packed as on a server."""
    repo = Repository(path)
    add_commit(repo, files, is_first=True)
    resets = "".join(f"reset refs/heads/{branch}\nfrom refs/heads/master\n" for branch in branches)
    plumb(repo, "fast-import", "--quiet", stdin=resets.encode())
    return repo


def add_commit(repo, files, is_first=False):
    script = "commit refs/heads/master\ncommitter T <t@example.org> 1 +0000\ndata 0\n"
    script += "" if is_first else "from refs/heads/master^0\n"
    script += "".join(
        f"M 100644 inline {name}\ndata {len(text)}\n{text}\n" for name, text in files.items()
    )
    plumb(repo, "fast-import", "--quiet", stdin=script.encode())


def peak_memory(pid="self"):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def compare_sides(title, targets, measure, rounds):
    """Print a table of stock beside hotpath.

    `measure(side)` yields `Sample`s, and ``(work, other tool, seconds)`` for the column "Also".
    """
    table = Table(title, targets)
    for number in range(rounds):
        for side in SIDES:
            progress(f"{title}: round {number + 1} of {rounds}, {side}")
            for result in measure(side):
                if isinstance(result, Sample):
                    table.record(result.work, side, result.seconds)
                else:
                    table.record(*result)
    table.print()


def medians(samples):
    by_work = {}
    for sample in samples:
        by_work.setdefault(sample.work, []).append(sample)
    return [
        Sample(
            work,
            statistics.median(sample.seconds for sample in group),
            max(sample.peak for sample in group),
        )
        for work, group in by_work.items()
    ]


def compare_sizes(title, scale, measure):
    """Print a table of hotpath at the normal size and at `scale` times that size.

    `measure(scale)` yields `Sample`s, each with the total time of a row's work.
    """
    columns = []
    for size in (1, scale):
        progress(f"{title}: scale {size}")
        columns.append(medians(measure(size)))
    print(f"\n{title}, at {scale} times the size\n")
    print(f"| Work | Time | At {scale} times | Grew by | Peak memory | At {scale} times |")
    print("|---|---|---|---|---|---|")
    for small, big in zip(*columns):
        times = [
            duration(small.seconds),
            duration(big.seconds),
            figure(big.seconds / small.seconds),
        ]
        peaks = [f"{sample.peak / 1e6:.0f} MB" for sample in (small, big)]
        print("|", " | ".join([small.work, *times, *peaks]), "|", flush=True)
