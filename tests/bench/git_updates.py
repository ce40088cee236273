"""Measures the CPU time of a gitfs update after each kind of push, at two sizes of repository.

Usage: python -m tests.bench.git_updates [--transport git] [--depth 1] [--no-stock] [TABLE ...]

Each side updates in its own process, so the figures leave out the server's work. On Salt 3008 stock
cannot fetch from our ``git://`` server, so use that transport with ``--no-stock``.
"""

import argparse
import contextlib
import statistics
import time

from tests.bench.git_common import PROVIDERS, peak_memory, progress
from tests.bench.table import OURS, STOCK, duration, figure
from tests.support.daemons import scratch_folder
from tests.support.git import git
from tests.support.git_history import History, served
from tests.support.git_locks import FORK
from tests.support.git_provider import Files, remote

ROUNDS, MANY_PUSHES = 3, 100


def long_history(repo, size):
    repo.push("master", count=size)


def big_tree(repo, size):
    repo.push("master", files={f"{n // 100}.d/{n}": b"%d" % n for n in range(size)})
    repo.push("master", "master", count=20)


def many_branches(repo, size):
    repo.push("master", count=20)
    repo.add_branches(size)
    repo.git("pack-refs", "--all")


def many_loose_branches(repo, size):
    repo.push("master", count=20)
    repo.add_branches(size, is_distinct=False)


def many_tags(repo, size):
    repo.push("master", count=size)
    repo.add_tags(size)
    repo.git("pack-refs", "--all")


def with_a_submodule(repo, size):
    repo.push("master", count=20)
    repo.pin("module", History(repo.path.with_name("module")).push("master", count=size))
    repo.add_branches(size)
    repo.git("pack-refs", "--all")


def pushes(repo):
    """Make each kind of change in turn, and yield its name."""
    yield "No change"
    repo.push("master", "master")
    yield "One commit"
    repo.push("master", "master~1")
    yield "A force push of one commit"
    first = repo.git("rev-list", "--max-parents=0", "master")
    repo.push("topic", first)
    yield "A new branch, from the first commit"
    repo.git("branch", "--delete", "--force", "topic")
    yield "That branch deleted"
    repo.git("tag", "--annotate", "--message=x", "moving", first)
    yield "A new tag"
    repo.git("tag", "--annotate", "--message=x", "--force", "moving", "master")
    yield "That tag moved"
    repo.git("tag", "--delete", "moving")
    yield "That tag deleted"
    repo.push("master", "master", count=300)
    yield "300 commits"
    repo.push("master", "master~300")
    yield "A force push that drops them"
    if (module := repo.path.with_name("module")).exists():
        git(module, "commit", "--quiet", "--allow-empty", "--message=x")
        repo.pin("module", git(module, "rev-parse", "HEAD"))
        yield "A new commit of the submodule"


#: For each table: the unit of its size, its two sizes, and the function that builds its repository.
TABLES = {
    "history": ("commits", (3000, 30_000), long_history),
    "tree": ("files", (5000, 50_000), big_tree),
    "branches": ("packed branches, each with a commit", (5000, 20_000), many_branches),
    "loose": ("loose branches on one commit", (5000, 20_000), many_loose_branches),
    "tags": ("annotated tags, each on a commit", (5000, 20_000), many_tags),
    "submodule": ("branches, and commits in their submodule", (5000, 20_000), with_a_submodule),
}


def serve_updates(pipe, folder, entry, side):
    opts = {"gitfs_provider": PROVIDERS[side]}
    opts["hotpath_git_submodules"] = folder.with_name("module").exists()
    files = Files(folder, [entry], update=False, **opts)
    while expected := pipe.recv():
        start = time.process_time()
        files.update()
        seconds = time.process_time() - start
        assert files.read("a") == expected
        pipe.send((seconds, peak_memory()))


@contextlib.contextmanager
def updater(folder, entry, side):
    """Yield a function that updates, checks the text of ``a``, and returns CPU and peak memory."""

    def update(expected):
        ours.send(expected)
        return ours.recv()

    ours, theirs = FORK.Pipe()
    child = FORK.Process(target=serve_updates, args=(theirs, folder, entry, side))
    child.start()
    theirs.close()
    try:
        yield update
    finally:
        child.kill()
        child.join()


def measure(build, size, sides, options):
    """Return ``{side: {row: seconds}}``, and each side's peak memory after the first fetch."""
    with scratch_folder() as folder, contextlib.ExitStack() as stack:
        repo = History(folder / "repo")
        build(repo, size)
        repo.git("repack", "--quiet", "-adf")
        url = stack.enter_context(served(folder, options.transport))
        entries = {STOCK: url, OURS: remote(url, depth=options.depth)}
        samples, peaks, updaters = {side: {} for side in sides}, {}, {}

        def record(row):
            text = repo.text()
            for side, update in updaters.items():
                seconds, peaks[side] = update(text)
                samples[side].setdefault(row, []).append(seconds)

        # The second pair of processes starts with a filled cache.
        for is_first in (True, False):
            with contextlib.ExitStack() as processes:
                for side in sides:
                    process = updater(folder / side, entries[side], side)
                    updaters[side] = processes.enter_context(process)
                if is_first:
                    record("The first fetch")
                    continue
                for _ in range(ROUNDS):
                    for row in pushes(repo):
                        record(row)
                for _ in range(MANY_PUSHES if build in (long_history, big_tree) else 0):
                    repo.push("master", "master")
                    record(f"One commit, the mean of {MANY_PUSHES}")
    # The mean includes the occasional merge of packs, which a median would hide.
    return {
        side: {
            row: (statistics.mean if "mean" in row else statistics.median)(times)
            for row, times in rows.items()
        }
        for side, rows in samples.items()
    }, peaks


def compare(name, options):
    what, sizes, build = TABLES[name]
    results = []
    for size, sides in zip(sizes, ([OURS], [OURS] if options.no_stock else [STOCK, OURS])):
        progress(f"Updates: {size:,} {what}")
        results.append(measure(build, size, sides, options))
    (small, _), (big, peaks) = results
    print(f"\nUpdates over {options.transport}://, with {sizes[1]:,} {what}\n")
    print(f"| Change | Stock | Hotpath | Hotpath with {sizes[0]:,} | Grew by |")
    print("|---|---|---|---|---|")
    for row, seconds in big[OURS].items():
        stock = duration(big[STOCK][row]) if STOCK in big else ""
        before = small[OURS][row]
        cells = [row, stock, duration(seconds), duration(before), figure(seconds / before)]
        print("|", " | ".join(cells), "|")
    memory = [f"{peaks[side] / 1e6:.0f} MB" if side in peaks else "" for side in (STOCK, OURS)]
    print("| Peak memory, after the first fetch |", " | ".join(memory), "| | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--transport", choices=["file", "git", "http"], default="http")
    parser.add_argument("--depth", type=int, default=0, help="of our side only")
    parser.add_argument("--no-stock", action="store_true")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no table is called {', '.join(unknown)}")
    for name in options.tables or TABLES:
        compare(name, options)


if __name__ == "__main__":
    main()
