"""Tracks memory, descriptors and disk over 1,000 commits and 10,000 idle git updates.

Usage: python -m tests.bench.git_growth [SCALE], which multiplies the size of the repository.

One process updates and reads both gitfs and pillar, over ``file://`` with an annotated tag.
It runs once on each transport.
"""

import random
import sys

import psutil

from tests.bench.git_common import add_commit, packed_repository, progress
from tests.support.daemons import scratch_folder
from tests.support.git_locks import FORK
from tests.support.git_provider import TRANSPORTS, Files, Pillars

COMMITS, IDLE_UPDATES = 1000, 10_000


def main(scale=1):
    for transport in TRANSPORTS:
        # Each transport gets a new process, so that its memory is its own.
        process = FORK.Process(target=measure, args=(transport, scale))
        process.start()
        process.join()
        assert process.exitcode == 0


def measure(transport, scale):
    process, rng = psutil.Process(), random.Random(0)
    with scratch_folder() as folder:
        bulk = {f"bulk/{number}": rng.randbytes(5000).hex() for number in range(100 * scale)}
        repo = packed_repository(folder / "repo", {**bulk, "pillar/a": ""})
        repo.git("tag", "--annotate", "--message=x", "v1")
        files = Files(folder, [repo.url], hotpath_git_transport=transport)
        pillars = Pillars(
            folder, [repo.url], git_pillar_root="pillar", hotpath_git_transport=transport
        )

        def commit_and_update(number):
            add_commit(repo, {"pillar/a": str(number)})
            files.update()
            pillars.update()
            assert files.read("pillar/a").decode() == pillars.trees()[0][1]["a"] == str(number)

        def stay_idle(_):
            files.update()
            assert not pillars.update()

        print(f"\nGrowth of the transport {transport}, with a repository of {scale} MB\n")
        print("| After | Memory | Descriptors | Threads | Disk |\n|---|---|---|---|---|")
        for kind, count, step in (
            ("commits", COMMITS, commit_and_update),
            ("idle updates", IDLE_UPDATES, stay_idle),
        ):
            progress(f"Growth: {count:,} {kind}")
            for number in range(1, count + 1):
                step(number)
                if number in (count // 10, count // 2, count):
                    memory, disk = process.memory_info().rss // 1000, files.disk_use() // 1000
                    print(
                        f"| {number:,} {kind} | {memory:,} kB | {process.num_fds()} "
                        f"| {process.num_threads()} | {disk:,} kB |",
                        flush=True,
                    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
