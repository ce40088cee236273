"""The git provider beside stock pygit2, through Salt's ``Fileserver`` and ``Pillar``.

Usage: python -m tests.bench.git_provider [SCALE]

Each group of rows runs in a new process with a new cache. Times are that process's CPU time.
"""

import contextlib
import functools
import hashlib
import logging.handlers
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
    filled,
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
    BIG_PILLAR: None,
    PUSHED: None,
}
SERVED = 500
ROUNDS = 5


def paths(count):
    return (f"d{it // 100}/f{it}.sls" for it in range(count))


def states(count):
    """Return files of about a kilobyte."""
    return {path: f"state-{it}: test.nop\n" * 50 for it, path in enumerate(paths(count))}


class DistantServer(HttpServer):
    """Answers after 50 ms. It runs git only for a request that it has not had before, and so takes
    next to no CPU from the side that is measured, like a server on another machine."""

    def __init__(self, root):
        self.remembered = functools.cache(super().run_git)
        super().__init__(root)

    def run_git(self, *request):
        time.sleep(0.05)
        return self.remembered(*request)


class Scene:
    """The repositories. Each method measures a group of rows with `opts`, in the cache `folder`."""

    def __init__(self, top, scale):
        self.scale = scale
        self.big = filled(top / "big", dict.fromkeys(paths(50_000 * scale), "a"))
        self.small = filled(top / "small", states(SERVED * scale))
        self.small.git("reset", "--quiet", "--hard")
        self.pillars = [
            Repository(top / f"p{it}", pillar_files(**{f"k{it}": it})) for it in range(5 * scale)
        ]
        #: Each remote has a URL of its own, so that no side can do the work once for all.
        self.aliases = [top / f"alias{it}" for it in range(50 * scale)]
        for alias in self.aliases:
            alias.symlink_to(self.pillars[0].path)
        self.distant = None

    def listing(self, folder, opts):
        files = Files(folder, [self.big.url], **opts)
        samples, answers = [], []
        for work in (LIST, LIST_AGAIN):
            with timing(samples, work):
                answers.append(files.files())
        assert answers == [sorted(paths(50_000 * self.scale))] * 2
        return samples

    def first_remote(self, folder, opts):
        files, served = Files(folder, [self.small.url], **opts), states(SERVED * self.scale)
        samples = [serve(files.server, served, work) for work in (COLD, WARM)]
        with timing(samples, IDLE):
            files.update()
        return samples

    def last_remote(self, folder, opts):
        others = [f"file://{it}" for it in self.aliases[1:]]
        files = Files(folder, [*others, self.small.url], **opts)
        return [serve(files.server, states(SERVED), work) for work in (FAR_COLD, FAR_WARM)]

    def updating(self, folder, opts):
        remotes = [f"{self.distant}/{it.name}" for it in self.aliases]
        files, samples = Files(folder, remotes, **opts), []
        complaints = logging.handlers.BufferingHandler(1000)
        complaints.setLevel(logging.ERROR)
        logging.root.addHandler(complaints)
        with timing(samples, UPDATE, time.monotonic):
            files.update()
        assert files.files() == ["data.sls", "top.sls"]
        assert not complaints.buffer
        return samples

    def pillar(self, folder, opts):
        remotes = [f"master {it.url}" for it in self.pillars]
        # With includes, Salt lists every remote's files for each remote: that work is square.
        return [self._compile(Pillars(folder, remotes, git_pillar_includes=False, **opts))]

    def big_pillar(self, folder, opts):
        files = {**states(10_000 * self.scale), **pillar_files(pushes=0)}
        repo, samples = filled(folder / "repo", files), []
        pillars = Pillars(folder, [f"master {repo.url}"], **opts)
        assert pillars.compile() == {"pushes": 0}
        add_commit(repo, pillar_files(pushes=1))
        pillars.update()
        for work in (PUSHED, BIG_PILLAR):
            with timing(samples, work):
                assert pillars.compile() == {"pushes": 1}
        return samples

    def _compile(self, pillars, times=5):
        samples, expected = [], {f"k{it}": it for it in range(len(self.pillars))}
        for _ in range(1 + times):
            with timing(samples, PILLAR):
                assert pillars.compile() == expected
        return sorted(samples[1:])[times // 2]

    def without_git(self, folder, _):
        """Return what the same work costs by other means."""
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        assert plumb(self.big, "ls-tree", "-r", "master").count(b"\n") == 50_000 * self.scale
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        found = [(LIST, "`git ls-tree -r`", sum(after[:2]) - sum(before[:2]))]

        opts = master_opts(folder, file_roots={"base": [str(self.small.path)]})
        server = salt.fileserver.Fileserver(opts)
        for work in (COLD, WARM):
            found.append((work, "`roots`", serve(server, states(SERVED), work).seconds / SERVED))

        names = [f"k{it}" for it in range(len(self.pillars))]
        roots = {f"{name}.sls": f"{name}: {it}" for it, name in enumerate(names)}
        roots = Repository(folder / "roots", {**roots, "top.sls": f"base: {{'*': {names}}}"})
        pillars = Pillars(folder, [], ext_pillar=[], pillar_roots={"base": [str(roots.path)]})
        return [*found, (PILLAR, "`pillar_roots`", self._compile(pillars).seconds)]


@contextlib.contextmanager
def timing(samples, work, clock=time.process_time):
    start = clock()
    yield
    samples.append(Sample(work, clock() - start, peak_memory()))


def serve(server, files, work):
    """Ask as a minion does: for the hash, and then for the content."""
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
def staged(scale):
    with scratch_folder() as top:
        scene = Scene(top, scale)
        with DistantServer(top) as server:
            scene.distant = server.url
            yield scene


def measure(scene, side):
    for group in (
        scene.listing,
        scene.first_remote,
        scene.last_remote,
        scene.updating,
        scene.pillar,
        scene.big_pillar,
    ):
        yield from in_a_new_process(group, side)


def main(scale=1):
    logging.root.setLevel(logging.WARNING)  # As in a daemon.

    def for_each_file(side):
        for it in measure(scene, side):
            is_total = it.work in (COLD, WARM, FAR_COLD, FAR_WARM, IDLE)
            yield it._replace(seconds=it.seconds / SERVED) if is_total else it
        if side == OURS:
            yield from in_a_new_process(scene.without_git, side)

    def at(size):
        with staged(size) as scene:
            for _ in range(ROUNDS):
                yield from measure(scene, OURS)

    if scale == 1:
        with staged(1) as scene:
            compare_sides(TITLE, TARGETS, for_each_file, ROUNDS)
    else:
        compare_sizes(TITLE, scale, at)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:2]))
