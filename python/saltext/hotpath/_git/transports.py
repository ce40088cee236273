"""Says what the transport ``auto`` stands for, and whether the ``git`` command can be used.

What it learns of ``git`` holds for the life of the process and its children, so that they agree on
which provider serves, and no update or compile starts a process for it.
"""

from __future__ import annotations

import functools
import os
import re
import shutil
import subprocess

import salt.utils.gitfs

from saltext.hotpath import _git, config

#: The oldest git that ``src/git/net/`` works with.
OLDEST_GIT = (2, 14)

_VERSION_TIMEOUT = 30


def stock_provider() -> str | None:
    """Return the provider that stock picks if the config names none."""
    if salt.utils.gitfs.PYGIT2_VERSION:
        return "pygit2"
    if _find_git(os.environ.get("PATH")) is None:
        return None
    if salt.utils.gitfs.GITPYTHON_VERSION:
        return "gitpython"
    return "gitcli" if "gitcli" in salt.utils.gitfs.GIT_PROVIDERS else None


def stock_would_run_git(role: str, opts: config.Opts) -> bool:
    """Return whether we serve `role` in place of GitPython or gitcli, without being named."""
    return not _git.is_named(role, opts) and stock_provider() in ("gitpython", "gitcli")


def resolve(chosen: object, role: str, opts: config.Opts) -> str:
    """Return ``builtin`` or ``git``. `chosen` is the remote's own setting, if it has one."""
    chosen = chosen or config.GIT_TRANSPORT.read(opts)
    if chosen != "auto":
        return str(chosen)
    # If git is unusable, the role is ours only because stock could not serve it either.
    return "git" if stock_would_run_git(role, opts) and not git_problem() else "builtin"


def git_problem() -> str | None:
    """Return why the transport ``git`` cannot be used, or None if it can."""
    git = _find_git(os.environ.get("PATH"))
    return "no git command is on the PATH" if git is None else _check_version(git)


@functools.lru_cache(4)
def _find_git(path: str | None) -> str | None:
    return shutil.which("git", path=path)


@functools.lru_cache(4)
def _check_version(git: str) -> str | None:
    try:
        output = subprocess.run(
            [git, "--version"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd="/",
            timeout=_VERSION_TIMEOUT,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"{git} cannot be run ({error})"
    match = re.search(rb"version (\d+)\.(\d+)[.\d]*", output)
    if match is None:
        return f"{git} does not tell its version"
    if (int(match[1]), int(match[2])) < OLDEST_GIT:
        oldest = ".".join(map(str, OLDEST_GIT))
        return f"{git} is {match[0].decode()}, and the transport git needs {oldest} or later"
    return None
