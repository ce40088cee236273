"""Lists a pillar's files without working out each file's relative path from scratch.

That work grows with the length of the root's path, and a git snapshot's is long. So this hook
serves `git_provider` as well as `pillar`. The folders are still read for each compile.
"""

from __future__ import annotations

import functools
import os
from types import ModuleType
from typing import Any

from saltext.hotpath._core import parts
from saltext.hotpath._git import scope
from saltext.hotpath._hooks._shape import require


def wrap(fileclient: ModuleType) -> None:
    stock = require(fileclient.PillarClient, "file_list", "self", "saltenv", "prefix")

    @functools.wraps(stock)
    def file_list(self: Any, saltenv: str = "base", prefix: str = "") -> Any:
        if prefix or not _is_served(self.opts):
            return stock(self, saltenv, prefix)
        roots = self.opts["pillar_roots"].get(saltenv, [])
        if not all(isinstance(root, str) for root in roots):
            return stock(self, saltenv, prefix)
        return [path for root in roots for path in _files_under(root, self.opts)]

    fileclient.PillarClient.file_list = file_list


def _is_served(opts: Any) -> bool:
    compile_ = scope.pillar_compile.get()
    if compile_ and compile_.snapshots:
        return True
    return opts.get("__role") != "minion" and parts.is_on("pillar", opts)


def _files_under(root: str, opts: Any) -> list[str]:
    import salt.fileserver
    import salt.utils.path

    # Only some releases of Salt's `os_walk` let its caller prune the walk.
    has_ignores = opts["file_ignore_regex"] or opts["file_ignore_glob"]
    walk: Any = salt.utils.path.os_walk if has_ignores else os.walk
    top, paths = os.path.join(root, ""), []
    for folder, subfolders, names in walk(top, followlinks=True):
        if has_ignores:
            is_ignored = functools.partial(salt.fileserver.is_file_ignored, opts)
            subfolders[:] = [name for name in subfolders if not is_ignored(name)]
        start = os.path.join(folder[len(top) :], "")
        paths += [start + name for name in names]
    return paths
