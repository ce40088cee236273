"""Real git repositories for Salt to fetch from, made with the git command line."""

import os
import subprocess
from pathlib import Path

import salt.utils.gitfs

#: The stock providers that this Salt has.
PROVIDERS = tuple(
    name for name in ("pygit2", "gitpython", "gitcli") if name in salt.utils.gitfs.GIT_PROVIDERS
)

_ISOLATED = {
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
    # Otherwise each commit starts a background git, in a folder that the test moves or removes.
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": "maintenance.auto",
    "GIT_CONFIG_VALUE_0": "false",
    # Git 3 has other defaults, and libgit2 reads neither.
    "GIT_DEFAULT_HASH": "sha1",
    "GIT_DEFAULT_REF_FORMAT": "files",
    "GIT_AUTHOR_NAME": "Test",
    "GIT_AUTHOR_EMAIL": "test@example.org",
    "GIT_COMMITTER_NAME": "Test",
    "GIT_COMMITTER_EMAIL": "test@example.org",
}


def git(folder, *arguments):
    """Run git in `folder`, ignoring the user's own config, and return what it printed."""
    return os.fsdecode(git_bytes(folder, *arguments)).strip()


def git_bytes(folder, *arguments, stdin=b""):
    """Like `git`, with bytes in and out."""
    done = subprocess.run(
        ["git", *arguments],
        cwd=folder,
        input=stdin,
        env={**os.environ, **_ISOLATED},
        capture_output=True,
        timeout=120,
        check=False,
    )
    assert done.returncode == 0, f"git {arguments} failed:\n{os.fsdecode(done.stderr)}"
    return done.stdout


class Repository:
    """A repository with a working tree. Given `files`, it starts with a commit of them."""

    def __init__(self, path, files=None, branch="master"):
        self.path = Path(path)
        self.url = f"file://{self.path}"
        self.path.mkdir(parents=True)
        self.git("init", "--quiet", "--template=", f"--initial-branch={branch}")
        if files is not None:
            self.commit(files)

    def git(self, *arguments):
        return git(self.path, *arguments)

    def commit(self, files, message="Change"):
        """Commit ``{name: text, bytes, or None to delete}``, and return the commit's id."""
        for name, content in files.items():
            path = self.path / name
            if content is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.encode() if isinstance(content, str) else content)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message", message)
        return self.git("rev-parse", "HEAD")


def pillar_files(**values):
    """Return the files of a pillar repository that gives every minion `values`."""
    data = "".join(f"{key}: {value}\n" for key, value in values.items())
    return {"top.sls": "base: {'*': [data]}\n", "data.sls": data}


def declared_options(module):
    """Return the keywords with which Salt's `module` declares its remotes' options, if it does."""
    names = ("PER_REMOTE_OVERRIDES", "PER_REMOTE_ONLY", "GLOBAL_ONLY")
    return {name.lower(): getattr(module, name) for name in names if hasattr(module, name)}
