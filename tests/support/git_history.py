"""Repositories with many commits or refs, made quickly with ``git fast-import``."""

import contextlib
import random

from tests.support.git import Repository
from tests.support.git_provider import plumb
from tests.support.git_servers import GitDaemon, HttpServer

#: The size of a file that does not compress.
BIG = 200_000


def noise(seed, size=BIG):
    """Return reproducible bytes that do not compress."""
    return random.Random(seed).randbytes(size)


@contextlib.contextmanager
def served(root, transport):
    """Yield the URL of the repository ``repo`` under `root`."""
    if transport == "file":
        yield f"file://{root}/repo"
    else:
        with {"git": GitDaemon, "http": HttpServer}[transport](root) as server:
            yield f"{server.url}/repo"


def packs_of(files):
    """Return the names of the packs in the cache of a `Files`."""
    return {path.name for path in files.cache.rglob("*.pack")}


class History(Repository):
    """A repository in which each commit is one second newer than the one before."""

    def __init__(self, path):
        super().__init__(path)
        # A pack takes less time to write than its loose objects.
        self.git("config", "fastimport.unpackLimit", "1")
        self.clock = 1_000_000_000

    def tip(self, name="master"):
        return self.git("rev-parse", f"{name}^0")

    def push(self, branch, start=None, count=1, files=None):
        """Point `branch` at `count` new commits on top of `start`, if given, and return its tip.

        Each commit changes the file ``a``, whose content `text` returns, and one of 100 files in
        ten folders.
        """
        script = [b"reset refs/heads/%s\n" % branch.encode()]
        script += [b"from %s\n" % self.tip(start).encode()] if start else []
        script += [self._commit(branch, files) for _ in range(count)]
        self._import(script)
        return self.tip(branch)

    def pin(self, name, commit):
        """Record `commit` of the repository `name` beside this one, as master's only submodule."""
        modules = f'[submodule "{name}"]\npath = {name}\nurl = ../{name}\n'
        self.git("reset", "--quiet", "--hard")
        self.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{name}")
        (self.path / name).mkdir(exist_ok=True)
        return self.commit({".gitmodules": modules})

    def text(self, name="master"):
        return self.git("show", f"{name}:a").encode()

    def add_branches(self, count, start="master", is_distinct=True, prefix="b"):
        """Add branches at `start`, each with a commit of its own if `is_distinct`."""
        parent, script = self.tip(start).encode(), []
        for name in (f"{prefix}{number}" for number in range(count)):
            script.append(b"reset refs/heads/%s\nfrom %s\n" % (name.encode(), parent))
            script += [self._commit(name)] if is_distinct else []
        self._import(script)

    def add_tags(self, count, is_annotated=True):
        """Create `count` tags on the newest commits of master, sharing commits if there are few."""
        commits = self.git("rev-list", f"--max-count={count}", "master").encode().split()
        form = b"reset refs/tags/v%d\nfrom %s\n"
        if is_annotated:
            form = b"tag v%d\nfrom %s\ntagger T <t@example.org> 1 +0000\ndata 0\n"
        self._import(form % (number, commits[number % len(commits)]) for number in range(count))

    def _commit(self, branch, files=None):
        self.clock += 1
        text = b"%d" % self.clock
        files = {"a": text, f"{self.clock % 10}/{self.clock % 100}": text, **(files or {})}
        head = b"commit refs/heads/%s\ncommitter T <t@example.org> %s +0000\ndata 0\n"
        change = b"M 100644 inline %s\ndata %d\n%s\n"
        changes = (change % (name.encode(), len(data), data) for name, data in files.items())
        return head % (branch.encode(), text) + b"".join(changes)

    def _import(self, script):
        plumb(self, "fast-import", "--quiet", "--force", stdin=b"".join(script))
