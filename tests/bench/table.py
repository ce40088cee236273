"""Collects the rounds of a benchmark, and prints stock beside hotpath as Markdown."""

import statistics
from collections import defaultdict

STOCK, OURS = "stock", "hotpath"
#: The order of the two sides within a round.
SIDES = (STOCK, OURS)


class Table:
    """`targets` maps each row's name to how many times cheaper hotpath should be, or to None."""

    def __init__(self, title, targets):
        self.title, self.targets = title, targets
        self.rounds = {work: defaultdict(list) for work in targets}

    def record(self, work, side, seconds):
        """Add one round. `side` is `STOCK`, `OURS`, or the name of another tool for comparison."""
        self.rounds[work][side].append(seconds)

    def median(self, work, side):
        return statistics.median(self.rounds[work][side])

    def print(self):
        print(f"\n{self.title}\n")
        print("| Work | Stock | Hotpath | Cheaper by | Target | Also |\n|---|---|---|---|---|---|")
        for work in self.targets:
            print("|", " | ".join([work, *self._cells(work)]), "|", flush=True)

    def _cells(self, work):
        rounds, target = self.rounds[work], self.targets[work]
        # Both sides of a round meet the same noise, so their ratio is steadier than either time.
        ratios = sorted(theirs / ours for theirs, ours in zip(rounds[STOCK], rounds[OURS]))
        ratio = statistics.median(ratios)
        yield from (duration(self.median(work, side)) for side in SIDES)
        yield f"{figure(ratio)} ({figure(ratios[0])} to {figure(ratios[-1])})"
        yield "" if target is None else f"{target}" if ratio >= target else f"{target}, **missed**"
        others = (side for side in rounds if side not in SIDES)
        yield ", ".join(f"{side} {duration(self.median(work, side))}" for side in others)


def figure(number):
    """Format a number with no more digits than a measurement can reproduce."""
    return f"{number:,.0f}" if number >= 10 else f"{number:.1f}" if number >= 1 else f"{number:.2f}"


def duration(seconds):
    if seconds >= 1:
        return f"{figure(seconds)} s"
    return f"{figure(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{figure(seconds * 1e6)} µs"
