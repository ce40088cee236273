"""Finds the commits that only the ``git`` command can check out, such as with LFS or git-crypt."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from saltext.hotpath._core import log_once
from saltext.hotpath._git import scope
from saltext.hotpath._git.checkout import CheckoutRemote
from saltext.hotpath._git.fileserver import Layer
from saltext.hotpath._native import GitError, GitRemote, GitSaltenv

_ATTRIBUTE = re.compile(rb"^[^#\n].*[ \t](filter|working-tree-encoding)=", re.MULTILINE)
#: Git ignores a larger ``.gitattributes``.
_MAX_FILE_SIZE = 100 << 20
_MAX_REMEMBERED = 256

_by_commit: dict[str, bool] = {}


def stock_pillar(remote: CheckoutRemote, compile_: scope.PillarCompile) -> Any:
    """Like `stock_checkout`, for the commit that `compile_` has resolved for `remote`."""
    key = (remote.native.folder, remote.get_checkout_target(), remote.fallback)
    stock = stock_checkout(remote, compile_.commits[key][1]) if key in compile_.commits else None
    if stock and not stock.pillar_dirs and remote.stock_clone and remote.stock_clone.has_failed():
        compile_.fail(
            f"git_pillar remote '{remote.id}' needs git's filters, and stock's clone of it could "
            "not be fetched"
        )
    return stock


def stock_checkout(remote: CheckoutRemote, commit: str) -> Any:
    """Return stock's role object with a checkout of `remote`, if `commit` needs git's filters."""
    if remote.stock_clone is None:
        return None
    needs_git = _by_commit.get(commit)
    if needs_git is None:
        # Our own checkout reports a damaged cache.
        with contextlib.suppress(GitError):
            if len(_by_commit) >= _MAX_REMEMBERED:
                _by_commit.clear()
            needs_git = _by_commit[commit] = _has_filters(remote.native, commit)
    stock = remote.stock_clone.role() if needs_git else None
    if needs_git and stock is None:
        log_once.warning(
            f"{remote.role} remote '{remote.id}' is checked out without the filters and encodings "
            "of its .gitattributes, since no provider of stock's may check it out"
        )
    return stock


def _has_filters(remote: GitRemote, commit: str) -> bool:
    unset: dict[str, Any] = dict.fromkeys(Layer._fields, False)
    layer = Layer(**unset)._replace(
        remote=remote,
        always_listed=True,
        listed_with=None,
        ref_types=["sha"],
        reference=commit,
        fallback=None,
        root="",
        mountpoint="",
    )
    tree = GitSaltenv(commit, [layer])
    paths = (path for path in tree.lists()[0] if f"/{path}".endswith("/.gitattributes"))
    blobs = (os.path.basename(found[0]) for found in map(tree.find, paths) if found)
    return any(_ATTRIBUTE.search(remote.chunk(blob, 0, _MAX_FILE_SIZE)) for blob in blobs)
