"""A real worker's memory over many pillar compiles, each for another minion's grains.

``python -m tests.bench.pillar_memory [COMPILES]``. One SLS is edited every 100 compiles.
"""

import sys

import salt.version

from tests.bench.pillar import site
from tests.bench.table import OURS
from tests.support import pillar_site
from tests.support.daemons import scratch_folder
from tests.support.monitoring import status

SLS_FILES = 6
SAMPLES = 5
#: By how many bytes a flat worker may grow after the first sample.
MAX_GROWTH = 8 << 20


def worker_memory(master):
    """Return the resident bytes of the process that has done the most work."""
    used = master.from_each_process(lambda each: (each.cpu_times().user, each.memory_info().rss))
    return max(used)[1]


def main(compiles=10_000):
    print(f"\nA worker's memory on Salt {salt.version.__version__}\n")
    print("| Compiles | Resident | In the caches |\n|---|---|---|")
    samples = []
    with scratch_folder() as folder:
        config = pillar_site.config(folder / "site", SLS_FILES, remotes=0)
        edited = folder / "site" / "app0.sls"
        text = edited.read_text()
        with site(folder, OURS, worker_threads=1, **config) as running:
            ((minion, grains),) = running.new_minions(1)
            for number in range(1, compiles + 1):
                if number % 100 == 0:
                    edited.write_text(f"{text}edit: {number}\n")
                (pillar,) = running.pillars([(minion, {**grains, "num_cpus": number})])
                assert pillar["app0"]["workers"] == 2 * number
                if number % (compiles // SAMPLES) == 0:
                    samples.append(worker_memory(running.master))
                    caches = status(running.master)["pillar"]["caches"].values()
                    cached = sum(counters["bytes"] for counters in caches)
                    print(f"| {number:,} | {samples[-1] / 1e6:.1f} MB | {cached / 1e6:.1f} MB |")
    if samples[-1] - samples[0] > MAX_GROWTH:
        sys.exit("The worker's memory is not flat.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
