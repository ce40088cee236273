"""Mends a working tree whose checkout was cut short. Git will not check out over half of one."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path
from typing import Any

#: What Salt and our locks keep in the folder that gitcli also uses as its working tree.
_BOOKKEEPING = (
    "fetch_request",
    *(f"{lock}.{end}" for lock in ("update", "checkout", "mountpoint") for end in ("lk", "untidy")),
)


def restore(provider: Any) -> None:
    """Make the files match HEAD again.

    The files that the checkout added are untracked. In a cache all such files can go. But winrepo's
    folders are the operator's, who may keep installers there. So there we stage the checkout's
    target, which makes a reset remove its files and no others.
    """
    is_cache = provider.role != "winrepo"
    if provider.provider == "gitpython":
        _with_gitpython(provider, is_cache)
    elif provider.provider == "pygit2":
        _with_pygit2(provider, is_cache)
    elif getattr(provider, "checks_out_to_working_dir", False):
        _with_gitcli(provider, is_cache)


def _targets(provider: Any) -> list[str]:
    """Return the revisions of which a checkout takes the first that exists."""
    names = filter(None, [provider.get_checkout_target(), getattr(provider, "fallback", None)])
    prefixes = ("refs/remotes/origin/", "refs/tags/", "")
    return [f"{prefix}{name}" for name in names for prefix in prefixes]


def _with_gitpython(provider: Any, is_cache: bool) -> None:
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


def _with_pygit2(provider: Any, is_cache: bool) -> None:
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


def _with_gitcli(provider: Any, is_cache: bool) -> None:
    def git(*arguments: str) -> None:
        done = provider._run_git(["--work-tree", provider.get_salt_working_dir(), *arguments])
        if done.returncode != 0:
            raise ChildProcessError(done.stderr.decode(errors="replace").strip())

    if not is_cache:
        for target in _targets(provider):
            with contextlib.suppress(ChildProcessError):
                git("read-tree", "--", target)
                break
    git("reset", "--hard")
    if is_cache:
        kept = [*_BOOKKEEPING, *_nested_checkouts(Path(provider.gitdir))]
        patterns = (re.sub(r"([][*?\\ ])", r"\\\1", name) for name in kept)
        git("clean", "-d", "-x", "--force", *(f"--exclude=/{it}" for it in patterns))


def _nested_checkouts(git_dir: Path) -> list[str]:
    """With ``__env__``, the repository and the files of ``a/b`` lie inside those of ``a``."""
    folders = (head.parent for head in git_dir.glob("*/**/HEAD"))
    return [str(it.relative_to(git_dir)) for it in folders if (it / "objects").is_dir()]
