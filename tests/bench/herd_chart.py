"""Runs and draws the herds, on stock and on the broker: ``python -m tests.bench.herd_chart``."""

import dataclasses
from pathlib import Path

import matplotlib.pyplot as plt

from tests.bench.herd import Herd, measure
from tests.bench.table import OURS, SIDES, STOCK

CHART = Path(__file__).parents[2] / "docs" / "herd.svg"
COLOURS = {STOCK: "#d55e00", OURS: "#0072b2"}

SMALL = Herd(signed_in=True)
#: Each herd, and its target as a multiple of the ideal time.
HERDS = {
    "80 minions": (SMALL, 1.25),
    "80 minions that stay connected": (dataclasses.replace(SMALL, stay_connected=True), 1.5),
    "3,000 minions, with sign-in": (Herd(minions=3000, pillar=0.3, timeout=30, give_up=300), 1.4),
}


def draw(axes, title, herd, outcomes):
    axes.plot([0, herd.ideal], [0, herd.minions], ":", color="grey", label="ideal")
    for side, outcome in outcomes.items():
        served = outcome.served_at
        times, counts = [0, *served, herd.give_up], [*range(len(served) + 1), len(served)]
        axes.plot(times, counts, color=COLOURS[side], label=side, drawstyle="steps-post")
    axes.set(title=title, xlabel="seconds", xlim=(0, herd.give_up), ylim=(0, 1.04 * herd.minions))
    axes.spines[["top", "right"]].set_visible(False)


def main():
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "herd"})
    figure, panels = plt.subplots(1, len(HERDS), figsize=(10, 3.2), layout="constrained")
    print("\n| Herd | Pillar, timeout | Stock | Hotpath | Target |\n|---|---|---|---|---|")
    for axes, (title, (herd, target)) in zip(panels, HERDS.items()):
        outcomes = {side: measure(herd, hotpath=side == OURS) for side in SIDES}
        verdict = target if outcomes[OURS].times_ideal <= target else f"{target}, **missed**"
        waits = f"{herd.pillar:g} s, {herd.timeout:g} s"
        print(f"| {title} | {waits} | {outcomes[STOCK]} | {outcomes[OURS]} | {verdict} |")
        draw(axes, title, herd, outcomes)
    panels[0].set(ylabel="minions that have their pillar")
    panels[0].legend(frameon=False, loc="center right")
    figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
