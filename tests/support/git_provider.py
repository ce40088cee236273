"""Salt's file server and pillar over git, inside the test's own process."""

import atexit
import contextlib
import copy
import functools
import hashlib
import os
from pathlib import Path

import salt.config
import salt.fileserver
import salt.pillar
import salt.pillar.git_pillar
import salt.utils.gitfs

import saltext.hotpath  # noqa: F401  (In a Salt program, the loader does this.)
from tests.support.git import declared_options, git_bytes

TRANSPORTS = ("builtin", "git")
#: Chooses the transport for `master_opts`. It is a variable so that a test's programs inherit it.
TRANSPORT_VARIABLE = "HOTPATH_TEST_GIT_TRANSPORT"


@functools.cache
def _default_opts():
    return salt.config.master_config(None)


def _remove_libgit2_home(folder):
    """Remove libgit2's home folder at exit.

    It is in the cache of the process's first test, and the SSH fetches of later tests create it
    again after that test's folder has been removed.
    """
    with contextlib.suppress(OSError):
        os.removedirs(folder / "cache/hotpath/git-v1/home")


def master_opts(folder, **opts):
    """Return the options of a master that has the git provider on, and its files in `folder`."""
    atexit.register(_remove_libgit2_home, folder)
    transport = os.environ.get(TRANSPORT_VARIABLE)
    return {
        **copy.deepcopy(_default_opts()),
        "cachedir": str(folder / "cache"),
        "extension_modules": str(folder / "extmods"),
        "file_roots": {},
        "pillar_roots": {},
        "winrepo_dir": str(folder / "win" / "repo"),
        "winrepo_dir_ng": str(folder / "win" / "repo-ng"),
        "winrepo_remotes": [],
        "winrepo_remotes_ng": [],
        "hotpath": ["git_provider"],
        **({"hotpath_git_transport": transport} if transport else {}),
        **opts,
    }


def remote(url, **options):
    """Return an entry of a list of remotes, as Salt's config has it."""
    return {url: [{key: value} for key, value in options.items()]} if options else url


class Files:
    """A file server with gitfs as its backend. It is updated once, unless `update` is false."""

    def __init__(self, folder, remotes, update=True, **opts):
        self.opts = master_opts(folder, fileserver_backend=["gitfs"], gitfs_remotes=remotes, **opts)
        self.cache = folder / "cache" / "hotpath"
        salt.utils.gitfs.GitFS.instance_map.clear()
        self.server = salt.fileserver.Fileserver(self.opts)
        self.server.init()
        if update:
            self.update()

    def update(self, **keywords):
        self.server.update(**keywords)

    def envs(self):
        return sorted(self.server.envs())

    def files(self, saltenv="base"):
        return self.server.file_list({"saltenv": saltenv})

    def folders(self, saltenv="base"):
        return self.server.dir_list({"saltenv": saltenv})

    def links(self, saltenv="base"):
        return self.server.symlink_list({"saltenv": saltenv})

    def mode(self, path, saltenv="base"):
        return self.server.find_file(f"|{path}", saltenv)["stat"][0]

    def read(self, path, saltenv="base"):
        """Download a file as a minion does, and check its hash. Return None if there is none."""
        load = {"path": f"|{path}", "saltenv": saltenv}
        if not (digest := self.server.file_hash(dict(load))):
            return None
        content = b""
        while data := self.server.serve_file({**load, "loc": len(content)})["data"]:
            content += data.encode() if isinstance(data, str) else data
        found = digest["hsum"] if isinstance(digest["hsum"], str) else digest["hsum"].decode()
        assert found == hashlib.new(digest["hash_type"], content).hexdigest()
        return content

    def serves(self, path, text):
        """Return whether `path` has `text`. Unlike `read`, this one request may race an update."""
        return self.server.serve_file({"path": path, "saltenv": "base", "loc": 0})["data"] == text

    def cached(self, *prefixes):
        """Return the cached names with these prefixes. Unlike a glob, this may race an update."""
        names = (name for _, folders, files in os.walk(self.cache) for name in folders + files)
        return [name for name in names if name.startswith(prefixes)]

    def disk_use(self):
        return sum(path.stat().st_size for path in self.cache.rglob("*") if path.is_file())


class Pillars:
    """A master's git pillar. It is not updated until `update` is called."""

    def __init__(self, folder, remotes, **opts):
        self.remotes = remotes
        self.cache = folder / "cache" / "hotpath"
        self.opts = master_opts(folder, **{"ext_pillar": [{"git": remotes}], **opts})

    def open(self, pillarenv=None):
        return salt.utils.gitfs.GitPillar(
            {**self.opts, "pillarenv": pillarenv},
            self.remotes,
            **declared_options(salt.pillar.git_pillar),
        )

    def update(self):
        return self.open().fetch_remotes()

    def trees(self, pillarenv=None):
        """Return the environment and the files of each folder that a compile would read."""
        pillar = self.open(pillarenv)
        pillar.checkout()
        return [(env, files_under(folder)) for folder, env in pillar.pillar_dirs.items()]

    def compile(self, pillarenv=None, ext=None):
        opts = copy.deepcopy(self.opts)
        pillar = salt.pillar.Pillar(opts, {}, "minion", None, ext=ext, pillarenv=pillarenv)
        return pillar.compile_pillar()


def files_under(folder):
    """Return the text of each file under `folder`, by relative path. Links are followed."""
    found = {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(parent, name) for name in names):
            found[str(path.relative_to(folder))] = path.read_text()
    return found


def plumb(repository, *arguments, stdin=b""):
    """Run one of git's plumbing commands, with bytes in and out."""
    return git_bytes(repository.path, *arguments, stdin=stdin)


def link(repository, links):
    """Commit ``{name: target}`` as symlinks."""
    for name, target in links.items():
        (repository.path / name).parent.mkdir(parents=True, exist_ok=True)
        (repository.path / name).symlink_to(target)
    return repository.commit({})


def add_submodule(repo, path, url, commit):
    """Commit a submodule at `path`, whether or not `url` has `commit`."""
    for key, value in (("path", path), ("url", url)):
        repo.git("config", "--file=.gitmodules", "--", f"submodule.{path}.{key}", value)
    (repo.path / path).mkdir(exist_ok=True)
    repo.git("update-index", "--add", "--cacheinfo", f"160000,{commit},{path}")
    return repo.commit({})
