"""Compares the git provider with stock pygit2, through Salt's ``Fileserver`` and ``Pillar``.

Usage: python -m tests.bench.git_provider [SCALE]

Each group of rows runs in a new process with a new cache. Times are the CPU time of that process
and of the children that it has waited for.
"""

import contextlib
import functools
import hashlib
import logging.handlers
import math
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import salt.fileserver

from tests.bench.git_common import (
    PROVIDERS,
    Sample,
    add_commit,
    compare_sides,
    compare_sizes,
    packed_repository,
    peak_memory,
)
from tests.bench.table import OURS
from tests.support.daemons import scratch_folder
from tests.support.git import Repository, pillar_files
from tests.support.git_provider import Files, Pillars, master_opts, plumb
from tests.support.git_servers import HttpServer

TITLE = "Git provider"
LIST, LIST_AGAIN = "List 50,000 files", "List them again"
COLD, WARM = "Find, hash and serve a file, cold", "Find, hash and serve a file, warm"
FAR_COLD, FAR_WARM = "The same from the 50th remote, cold", "The same from the 50th remote, warm"
UPDATE = "Update 50 unchanged remotes, 50 ms away (wall)"
IDLE = "An idle update, for each of 500 files served before"
PILLAR = "Pillar from 5 git remotes"
BIG_PILLAR, PUSHED = "Pillar from 10,000 files", "The same just after a push"
TARGETS = {
    LIST: 20,
    LIST_AGAIN: None,
    COLD: 5,
    WARM: 5,
    FAR_COLD: 10,
    FAR_WARM: 10,
    UPDATE: 6,
    IDLE: 20,
    PILLAR: 1,
    BIG_PILLAR: 1,
    PUSHED: 1,
}
SERVED = 500
ROUNDS = 5


def paths(count):
    return (f"d{number // 100}/f{number}.sls" for number in range(count))


def states(count):
    """Return files of about a kilobyte."""
    return {path: f"state-{number}: test.nop\n" * 50 for number, path in enumerate(paths(count))}


class DistantServer(HttpServer):
    """An HTTP git server that answers after 50 ms.

    It caches git's responses, so that like a server on another machine it takes almost no CPU from
    the side that is measured.
    """

    def __init__(self, root):
        self.cached_run_git = functools.cache(super().run_git)
        super().__init__(root)

    def run_git(self, *request):
        time.sleep(0.05)
        return self.cached_run_git(*request)


class Scenario:
    """The repositories, and one method for each group of rows.

    Each such method measures with the Salt options `opts` and a new cache in `folder`.
    """

    def __init__(self, root, scale):
        self.scale = scale
        self.listed, self.served = int(50_000 * scale), int(SERVED * scale)
        self.big = packed_repository(root / "big", dict.fromkeys(paths(self.listed), "a"))
        self.small = packed_repository(root / "small", states(self.served))
        self.small.git("reset", "--quiet", "--hard")
        self.pillars = [
            Repository(root / f"p{number}", pillar_files(**{f"k{number}": number}))
            for number in range(math.ceil(5 * scale))
        ]
        #: Each remote has its own URL, so that neither side can share work between remotes.
        self.aliases = [root / f"alias{number}" for number in range(math.ceil(50 * scale))]
        for alias in self.aliases:
            alias.symlink_to(self.pillars[0].path)
        self.distant_url = None

    def listing(self, folder, opts):
        files = Files(folder, [self.big.url], **opts)
        samples, answers = [], []
        for work in (LIST, LIST_AGAIN):
            with timing(samples, work):
                answers.append(files.files())
        assert answers == [sorted(paths(self.listed))] * 2
        return samples

    def first_remote(self, folder, opts):
        files, served = Files(folder, [self.small.url], **opts), states(self.served)
        samples = [serve(files.server, served, work) for work in (COLD, WARM)]
        with timing(samples, IDLE):
            files.update()
        return samples

    def last_remote(self, folder, opts):
        others = [f"file://{alias}" for alias in self.aliases[1:]]
        files = Files(folder, [*others, self.small.url], **opts)
        return [serve(files.server, states(SERVED), work) for work in (FAR_COLD, FAR_WARM)]

    def updating(self, folder, opts):
        remotes = [f"{self.distant_url}/{alias.name}" for alias in self.aliases]
        files, samples = Files(folder, remotes, **opts), []
        errors = logging.handlers.BufferingHandler(1000)
        errors.setLevel(logging.ERROR)
        logging.root.addHandler(errors)
        with timing(samples, UPDATE, time.monotonic):
            files.update()
        assert files.files() == ["data.sls", "top.sls"]
        assert not errors.buffer
        return samples

    def pillar(self, folder, opts):
        remotes = [f"master {repo.url}" for repo in self.pillars]
        # With includes on, Salt lists every remote's files for each remote, which is quadratic.
        return [self._compile(Pillars(folder, remotes, git_pillar_includes=False, **opts))]

    def big_pillar(self, folder, opts):
        files = {**states(10_000 * self.scale), **pillar_files(pushes=0)}
        repo, samples = packed_repository(folder / "repo", files), []
        pillars = Pillars(folder, [f"master {repo.url}"], **opts)
        assert pillars.compile() == {"pushes": 0}
        add_commit(repo, pillar_files(pushes=1))
        pillars.update()
        for work in (PUSHED, BIG_PILLAR):
            with timing(samples, work):
                assert pillars.compile() == {"pushes": 1}
        return samples

    def _compile(self, pillars, times=5):
        samples, expected = [], {f"k{number}": number for number in range(len(self.pillars))}
        for _ in range(1 + times):
            with timing(samples, PILLAR):
                assert pillars.compile() == expected
        return sorted(samples[1:])[times // 2]

    def without_git(self, folder, _):
        """Return what the same work costs without a git provider, for the column "Also"."""
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert plumb(self.big, "ls-tree", "-r", "master").count(b"\n") == self.listed
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        found = [(LIST, "`git ls-tree -r`", sum(after[:2]) - sum(before[:2]))]

        opts = master_opts(folder, file_roots={"base": [str(self.small.path)]})
        server = salt.fileserver.Fileserver(opts)
        for work in (COLD, WARM):
            found.append((work, "`roots`", serve(server, states(SERVED), work).seconds / SERVED))

        names = [f"k{number}" for number in range(len(self.pillars))]
        roots = {f"{name}.sls": f"{name}: {number}" for number, name in enumerate(names)}
        roots = Repository(folder / "roots", {**roots, "top.sls": f"base: {{'*': {names}}}"})
        pillars = Pillars(folder, [], ext_pillar=[], pillar_roots={"base": [str(roots.path)]})
        return [*found, (PILLAR, "`pillar_roots`", self._compile(pillars).seconds)]


def cpu_time():
    """Return the CPU time of this process and its ended children, such as gitcli's commands."""
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@contextlib.contextmanager
def timing(samples, work, clock=cpu_time):
    start = clock()
    yield
    samples.append(Sample(work, clock() - start, peak_memory()))


def serve(server, files, work):
    """Request each file as a minion does: first its hash, and then its content."""
    digests = {name: hashlib.sha256(text.encode()).hexdigest() for name, text in files.items()}
    samples = []
    with timing(samples, work):
        for name, text in files.items():
            load = {"path": name, "saltenv": "base"}
            assert server.file_hash(load)["hsum"] in (digests[name], digests[name].encode())
            assert server.serve_file({**load, "loc": 0})["data"] in (text, text.encode())
    return samples[0]


def in_a_new_process(group, side):
    opts = dict.fromkeys(("gitfs_provider", "git_pillar_provider"), PROVIDERS[side])
    opts["hotpath"] = False
    fork = multiprocessing.get_context("fork")
    with scratch_folder() as folder, ProcessPoolExecutor(1, fork) as pool:
        return pool.submit(group, folder, opts).result()


@contextlib.contextmanager
def running_scenario(scale):
    with scratch_folder() as root:
        scenario = Scenario(root, scale)
        with DistantServer(root) as server:
            scenario.distant_url = server.url
            yield scenario


def measure(scenario, side):
    for group in (
        scenario.listing,
        scenario.first_remote,
        scenario.last_remote,
        scenario.updating,
        scenario.pillar,
        scenario.big_pillar,
    ):
        yield from in_a_new_process(group, side)


def main(scale=1):
    logging.root.setLevel(logging.WARNING)  # As in a daemon.

    def for_each_file(side):
        for sample in measure(scenario, side):
            is_total = sample.work in (COLD, WARM, FAR_COLD, FAR_WARM, IDLE)
            yield sample._replace(seconds=sample.seconds / SERVED) if is_total else sample
        if side == OURS:
            yield from in_a_new_process(scenario.without_git, side)

    def measure_at_size(size):
        with running_scenario(size) as scenario:
            for _ in range(ROUNDS):
                yield from measure(scenario, OURS)

    if scale == 1:
        with running_scenario(1) as scenario:
            compare_sides(TITLE, TARGETS, for_each_file, ROUNDS)
    else:
        compare_sizes(TITLE, scale, measure_at_size)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
