"""Restores a working tree after an interrupted checkout.

Git refuses to check out over the modified and untracked files that half a checkout leaves.
"""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

#: The files that Salt and our locks keep in the folder that is also gitcli's working tree.
_BOOKKEEPING_FILES = (
    "fetch_request",
    *(
        f"{lock}.{suffix}"
        for lock in ("update", "checkout", "mountpoint")
        for suffix in ("lk", "untidy")
    ),
)


def restore(provider: Any) -> None:
    """Make the working tree match HEAD again.

    The files that the interrupted checkout added are untracked. In a cache, all untracked files can
    be deleted. But an operator may keep installers in winrepo's folders. So there the checkout's
    target is read into the index first, and a hard reset then removes only the target's files.
    """
    is_cache = provider.role != "winrepo"
    if provider.provider == "gitpython":
        _restore_with_gitpython(provider, is_cache)
    elif provider.provider == "pygit2":
        _restore_with_pygit2(provider, is_cache)
    elif getattr(provider, "checks_out_to_working_dir", False):
        _restore_with_gitcli(provider, is_cache)


def _targets(provider: Any) -> list[str]:
    """Return the revisions that a checkout tries, in order, until one exists."""
    names = filter(None, [provider.get_checkout_target(), getattr(provider, "fallback", None)])
    prefixes = ("refs/remotes/origin/", "refs/tags/", "")
    return [f"{prefix}{name}" for name in names for prefix in prefixes]


def _restore_with_gitpython(provider: Any, is_cache: bool) -> None:
    from salt.utils.gitfs import git as gitpython

    git = provider.repo.git
    if not is_cache:
        for ref in _targets(provider):
            with contextlib.suppress(gitpython.GitCommandError):
                git.read_tree(ref)
                break
    git.reset("--hard")
    if is_cache:
        git.clean("-d", "-x", "--force")


def _restore_with_pygit2(provider: Any, is_cache: bool) -> None:
    from salt.utils.gitfs import pygit2

    repo, strategy = provider.repo, pygit2.GIT_CHECKOUT_FORCE
    if is_cache:
        strategy |= pygit2.GIT_CHECKOUT_REMOVE_UNTRACKED | pygit2.GIT_CHECKOUT_REMOVE_IGNORED
    else:
        for target in _targets(provider):
            with contextlib.suppress(KeyError, ValueError):
                repo.index.read_tree(repo.revparse_single(target).peel(pygit2.Tree))
                repo.index.write()
                break
    tree = repo[repo.TreeBuilder().write()] if repo.head_is_unborn else repo.head.peel().tree
    repo.checkout_tree(tree, strategy=strategy)


def _restore_with_gitcli(provider: Any, is_cache: bool) -> None:
    def git(*arguments: str) -> None:
        result = provider._run_git(["--work-tree", provider.get_salt_working_dir(), *arguments])
        if result.returncode != 0:
            raise ChildProcessError(result.stderr.decode(errors="replace").strip())

    if not is_cache:
        for target in _targets(provider):
            with contextlib.suppress(ChildProcessError):
                git("read-tree", "--", target)
                break
    git("reset", "--hard")
    if is_cache:
        kept = [*_BOOKKEEPING_FILES, *_nested_checkouts(Path(provider.gitdir))]
        patterns = (re.sub(r"([][*?\\ ])", r"\\\1", name) for name in kept)
        git("clean", "-d", "-x", "--force", *(f"--exclude=/{pattern}" for pattern in patterns))


def _nested_checkouts(git_dir: Path) -> list[str]:
    """Return the folders of other saltenvs that lie inside this saltenv's working tree.

    With ``__env__``, the repository and the files of ``a/b`` are inside those of ``a``.
    """
    folders = (head.parent for head in git_dir.glob("*/**/HEAD"))
    return [str(path.relative_to(git_dir)) for path in folders if (path / "objects").is_dir()]
